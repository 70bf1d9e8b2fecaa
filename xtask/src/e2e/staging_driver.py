"""staging_driver.py KUBELET_ROOT DATA: a CSI node plugin that stages, as most drivers do.

It mounts DATA/HANDLE on the staging path with a FUSE server, and binds that into each pod's directory. On SIGHUP it
mounts everything afresh, as a driver does after a restart. The fields have their numbers from the CSI specification.
"""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import empty_pb2, unknown_fields

NAME = "staging.example.com"
STAGE_UNSTAGE_VOLUME = 1
root, data = sys.argv[1:]
endpoint = f"{root}/plugins/{NAME}/csi.sock"
# Each has what is mounted on a path: a volume's handle, or a staging path.
staged = {}
published = {}


def field(number, value):
    """Encodes a field that is a small number, or a string or a message of under 128 bytes."""
    if isinstance(value, int):
        return bytes([number << 3, value])
    value = value.encode() if isinstance(value, str) else value
    assert len(value) < 128
    return bytes([number << 3 | 2, len(value)]) + value


def decode(request):
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(request))
    return {item.field_number: item.data for item in fields}


def mount_server(handle, staging):
    subprocess.run(["bindfs", os.path.join(data, handle), staging], check=True)


def bind(staging, target):
    os.makedirs(target, exist_ok=True)
    subprocess.run(["mount", "--bind", staging, target], check=True)


def unmount(path):
    subprocess.run(["umount", "--no-canonicalize", "--lazy", path], check=True)


def stage(request):
    handle, staging = request[1].decode(), request[3].decode()
    if staging not in staged:
        mount_server(handle, staging)
        staged[staging] = handle


def unstage(request):
    if staged.pop(request[2].decode(), None):
        unmount(request[2].decode())


def publish(request):
    staging, target = request[3].decode(), request[4].decode()
    if target not in published:
        bind(staging, target)
        published[target] = staging


def unpublish(request):
    target = request[2].decode()
    if published.pop(target, None):
        unmount(target)
        os.rmdir(target)


def mount_afresh(*_):
    for path in [*published, *staged]:
        unmount(path)
    for staging, handle in staged.items():
        mount_server(handle, staging)
    for target, staging in published.items():
        bind(staging, target)
    print("mounted afresh", flush=True)


SERVICES = {
    "pluginregistration.Registration": {
        "GetInfo": lambda _: field(1, "CSIPlugin") + field(2, NAME) + field(3, endpoint) + field(4, "1.0.0"),
        "NotifyRegistrationStatus": lambda _: None,
    },
    "csi.v1.Node": {
        "NodeGetInfo": lambda _: field(1, os.uname().nodename),
        "NodeGetCapabilities": lambda _: field(1, field(1, field(1, STAGE_UNSTAGE_VOLUME))),
        "NodeStageVolume": stage,
        "NodeUnstageVolume": unstage,
        "NodePublishVolume": publish,
        "NodeUnpublishVolume": unpublish,
    },
}


def handler(method):
    return grpc.unary_unary_rpc_method_handler(lambda request, _: method(decode(request)) or b"")


server = grpc.server(ThreadPoolExecutor(1))
for service, methods in SERVICES.items():
    handlers = {name: handler(method) for name, method in methods.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
os.makedirs(os.path.dirname(endpoint), exist_ok=True)
server.add_insecure_port(f"unix://{endpoint}")
server.add_insecure_port(f"unix://{root}/plugins_registry/{NAME}.sock")
signal.signal(signal.SIGHUP, mount_afresh)
server.start()
while True:
    signal.pause()
