# csi.sh IMAGE...: a real kubelet has its NFS volumes mounted by the chart's CSI plugin.
here=$(dirname "$(readlink -f "$0")")
source "$here/common.sh"
timeout_seconds=400 pause=1 kubelet_root=/var/lib/elsewhere/kubelet
more_logs='/var/log/pods/mountscope_*/*/*.log'
source "$here/cluster.sh"

PATH+=:/run/guest/bin
nfs-server start
exported=/run/nfs-server/export
mkdir -p $exported/{near,far}
# Only the cluster's DNS knows this name, and only a pod's search domains complete its short form.
busybox ip address add 10.96.0.10/32 dev lo
printf '%s\n' '@ IN SOA ns admin 1 60 60 60 1' 'nas.storage.svc IN A 127.0.0.2' >cluster.zone
printf '%s\n' 'cluster.local {' 'bind 10.96.0.10' 'file cluster.zone' '}' >Corefile
coredns >coredns.log 2>&1 &

chart=(mountscope "$checkout/deploy/helm/mountscope" --namespace mountscope --set "csi.enabled=true,csi.kubeletRoot=$kubelet_root")
helm install "${chart[@]}" --create-namespace
is_registered() { api /apis/storage.k8s.io/v1/csinodes | jq -e '.items[0].spec.drivers[0].name == "nfs.csi.k8s.io"'; }
expect "kubelet has registered the plugin" is_registered
expect "the plugin's pod is ready" is_ready $ours

# claim NAME SERVER VERSION: a PersistentVolume as csi-driver-nfs has them, and its claim.
claim() {
  kubectl apply -f - <<OBJECTS
apiVersion: v1
kind: PersistentVolume
metadata: {name: pv-$1}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteMany]
  mountOptions: [nfsvers=$3]
  csi:
    driver: nfs.csi.k8s.io
    volumeHandle: "$2##$1#"
    volumeAttributes: {server: $2, share: /, subDir: '\${pvc.metadata.name}', csi.storage.k8s.io/pvc/name: $1,
      csi.storage.k8s.io/pvc/namespace: default}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: $1}
spec: {volumeName: pv-$1, accessModes: [ReadWriteMany], resources: {requests: {storage: 1Mi}}}
OBJECTS
}
# Both addresses are one server, and with the same version the kernel would notice and use only one.
claim near nas.storage 4.2
claim far 127.0.0.3 4.1
are_bound() { api /api/v1/persistentvolumeclaims | jq -e 'all(.items[]; .status.phase == "Bound")'; }
expect "the claims are bound" are_bound

pods=/api/v1/namespaces/default/pods
# start CLAIM POD...: each pod writes a file of its own name. This is much quicker than kubectl.
start() {
  for pod in "${@:2}"; do
    api $pods -o /dev/null -H 'Content-Type: application/yaml' --data-binary @- <<POD
apiVersion: v1
kind: Pod
metadata: {name: $pod}
spec:
  hostNetwork: true
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  tolerations: [{operator: Exists}]
  containers:
    - name: app
      image: localhost/busybox:1
      command: [/busybox, sh, -c, 'echo hello >/data/$pod && exec /busybox sleep 86400']
      volumeMounts: [{name: data, mountPath: /data}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: $1}}]
POD
  done
}
stop() { for pod; do api "$pods/$pod" -o /dev/null -X DELETE; done; }
have_written() { for pod in "${@:2}"; do grep -x hello "$exported/$1/$pod" || return; done; }
is_gone() { is_empty "$pods?fieldSelector=metadata.name=$1"; }
nothing_is_left() {
  is_empty $pods && ! grep kubernetes.io~csi /proc/1/mountinfo &&
    ! compgen -G "$kubelet_root/pods/*/volumes/kubernetes.io~csi/*" &&
    daemon http://localhost/v1/operations | jq -e '.operations == []'
}
# lives POD: the whole life of a pod on the near server. It sets `took` to the seconds that it has taken.
lives() {
  local began=$SECONDS
  start near "$1"
  pause=0.5 expect "the pod $1 has written its file" have_written near "$1"
  stop "$1"
  pause=0.5 expect "the pod $1 has gone" is_gone "$1"
  took=$((SECONDS - began))
}

echo "1. A pod's whole life"
lives first
expect "no mount and no directory is left" nothing_is_left
for kind in mount unmount; do
  timeout_seconds=0 expect "the $kind is in the stream with its pod and claim" is_logged \
    ".operation.kind == \"$kind\" and .operation.state == \"done\" and .pod.name == \"first\" and .volume.claim == \"near\""
done
timeout_seconds=0 expect "it has caused no alert and no warning" is_silent

echo "2. One of two servers is dead"
start far stranded
expect "the pod on the far server has written its file" have_written far stranded
has_usage() { curl -skf https://127.0.0.1:10250/metrics | grep 'kubelet_volume_stats_capacity_bytes.*"far"} [1-9]'; }
expect "kubelet has the volume's statistics" has_usage
lives before
took_before=$took
nfs-server drop 127.0.0.3
start far latecomer unwanted
lives during
echo "a pod on the near server lived for ${took_before}s before the outage, and for ${took}s in it"
timeout_seconds=0 expect "that is as quick as before" test $took -le $((took_before * 3 / 2 + 5))
has_event() { api /api/v1/namespaces/default/events | jq -er ".items[] | select(.involvedObject.name == \"$1\" and .reason == \"$2\") | .message" | grep "$3"; }
expect "a new pod's events give the cause" has_event latecomer FailedMount 'NFS server 127.0.0.3 is not ready: the server has not answered'
cat last.log
began=$SECONDS
stop stranded unwanted
both_are_gone() { is_gone stranded && is_gone unwanted; }
timeout_seconds=30 expect "a running and a pending pod on the dead server are gone within 30 s" both_are_gone
echo "that took $((SECONDS - began))s"
nfs-server heal
expect "the new pod starts by itself" have_written far latecomer
stop latecomer
expect "no mount and no directory is left" nothing_is_left

echo "3. A pod ends with unflushed writes to a dead server"
# It writes through a mapping when it is told to stop. With no file open, nothing flushes that at its exit.
api $pods -o /dev/null -H 'Content-Type: application/yaml' --data-binary @- <<POD
apiVersion: v1
kind: Pod
metadata: {name: mapper}
spec:
  hostNetwork: true
  automountServiceAccountToken: false
  tolerations: [{operator: Exists}]
  containers:
    - name: app
      image: localhost/busybox:1
      command:
        - /usr/bin/python3
        - -c
        - |
          import ctypes, mmap, os, signal
          libc = ctypes.CDLL(None)
          libc.mmap.restype = ctypes.c_void_p
          file = os.open("/data/mapped", os.O_RDWR | os.O_CREAT)
          os.write(file, b"-----\n")
          page = libc.mmap(None, 6, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, ctypes.c_long(0))
          os.close(file)
          ctypes.string_at(page, 6)
          signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
          with open("/data/mapper", "w") as ready: ready.write("hello\n")
          signal.sigwait([signal.SIGTERM])
          ctypes.memmove(page, b"hello", 5)
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: usr, mountPath: /usr}
        - {name: usr, mountPath: /lib, subPath: lib}
        - {name: usr, mountPath: /lib64, subPath: lib64}
  volumes:
    - {name: data, persistentVolumeClaim: {claimName: far}}
    - {name: usr, hostPath: {path: /usr}}
POD
expect "the pod has mapped its file" have_written far mapper
nfs-server drop 127.0.0.3
stop mapper
expect "the claim's events say that writes are unflushed" has_event far WritesUnflushed '127.0.0.3 .*has not taken .*unflushed'
cat last.log
expect "kubelet is told why the volume cannot go" grep -m1 'has unflushed writes' kubelet.log
is_held() { ! is_gone mapper && grep kubernetes.io~csi /proc/1/mountinfo && grep -x -- ----- $exported/far/mapped; }
timeout_seconds=0 expect "the pod and its mount stay" is_held
helm upgrade "${chart[@]}" --set podAnnotations.outage=yes
is_replaced() { api $ours | jq -e "[.items[].metadata.annotations.$1] == [\"yes\"]" && is_ready $ours; }
expect "the plugin's pod is replaced during the outage" is_replaced outage
has_alert() { daemon http://localhost/v1/status | jq -e 'any(.alerts[]; .kind == "writes_unflushed")'; }
expect "the new daemon raises the alert again" has_alert
timeout_seconds=0 expect "the pod and its mount still stay" is_held
nfs-server heal
expect "the pod goes once the server is back" is_gone mapper
timeout_seconds=0 expect "its write has arrived by then" have_written far mapped
has_no_alert() { daemon http://localhost/v1/status | jq -e 'all(.alerts[]; .kind != "writes_unflushed")'; }
expect "the alert has ended" has_no_alert
expect "no mount and no directory is left" nothing_is_left

echo "4. Ten pods come and go, while other mounts churn and the plugin is killed"
mkdir /run/churn
while :; do busybox mount -t tmpfs churn /run/churn && busybox umount /run/churn && sleep 0.3; done &
churn=$!
has_work() { daemon http://localhost/metrics | grep -E "^mountscope_csi_calls_total.*method=\"$1\""; }
# Kills the daemon at a random moment after it has been given the first of some work.
kill_during() {
  pause=0.1 expect "the daemon is asked to $1" has_work "$1"
  sleep "0.$((RANDOM % 10))"
  kill -KILL "$(daemon http://localhost/v1/status | jq -e .pid)"
}
for round in $(seq "${SCENARIO_ROUNDS:-3}"); do
  crowd=(crowd-$round-{0..9})
  # A fresh daemon has counted no call.
  kill -KILL "$(daemon http://localhost/v1/status | jq -e .pid)"
  expect "the daemon is back" daemon http://localhost/v1/operations
  start near "${crowd[@]}" &
  kill_during publish
  wait $!
  expect "round $round: all ten have written" have_written near "${crowd[@]}"
  stop "${crowd[@]}" &
  kill_during unpublish
  wait $!
  expect "round $round: no pod, mount, directory or operation is left" nothing_is_left
done
kill $churn

echo "5. An upgrade, and a restart of kubelet"
start near lasting
expect "the pod has written its file" have_written near lasting
mounted=$(grep kubernetes.io~csi /proc/1/mountinfo)
helm upgrade "${chart[@]}" --set podAnnotations.upgraded=yes
expect "the plugin's pod has been replaced" is_replaced upgraded
still_works() {
  kubectl exec lasting -- /busybox sh -c "echo hello >/data/$1" && have_written near "$1" &&
    [[ $(grep kubernetes.io~csi /proc/1/mountinfo) == "$mounted" ]]
}
timeout_seconds=0 expect "the pod's mount is the same, and works" still_works after-upgrade
kill $kubelet
wait $kubelet || true
start_kubelet
republished() { has_work publish | grep 'code="Ok"'; }
expect "the new kubelet has registered the plugin, and published the volume again" republished
expect "the pod's mount is the same, and works" still_works after-restart
stop lasting
expect "no mount and no directory is left" nothing_is_left
