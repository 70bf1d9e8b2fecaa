#!/bin/sh
# A Ceph cluster of one monitor, one OSD and one metadata server on a guest's loopback, and outages of it.
set -eu

state=/run/ceph-server
cluster=c0ffee00-0000-4000-8000-000000000001

usage() {
    cat >&2 <<END
usage: ceph-server start    serve CephFS as 127.0.0.1:6789:/, to the client "admin" with no key
       ceph-server pause    stop the OSD and the metadata server, while the monitor goes on
       ceph-server resume   end that outage
       ceph-server image    make an RBD image, map it, and print its device
       ceph-server evict    evict the clients of CephFS
       ceph-server stop     end the cluster, and discard its data
END
    exit 2
}

use_ceph() {
    libraries=${CEPH_TREE:?only a scenario that needs Ceph has it}/usr/lib/$(uname -m)-linux-gnu
    export CEPH_CONF=$state/ceph.conf PATH="$PATH:$CEPH_TREE/usr/bin"
    export LD_LIBRARY_PATH="$libraries:$libraries/ceph:$CEPH_TREE/usr/lib:$CEPH_TREE/usr/lib/ceph"
    export PYTHONPATH="$CEPH_TREE/usr/lib/python3/dist-packages"
}

tell_monitor() {
    /usr/bin/python3 -B "$CEPH_TREE/usr/bin/ceph" "$@"
}

configure() {
    {
        printf '[global]\nfsid = %s\nmon_host = v1:127.0.0.1:6789\nms_bind_msgr2 = false\n' $cluster
        printf '%s_addr = 127.0.0.1\n' public cluster
        printf 'auth_%s_required = none\n' client cluster service
        printf "%s_data = $state/%s\n" mon mon osd osd mds mds
        printf 'run_dir = %s\npid_file = %s/$type.pid\nlog_file = %s/$type.log\n' $state $state $state
        printf 'plugin_dir = %s/ceph\nosd_class_dir = %s/rados-classes\n' "$libraries" "$libraries"
        # There is one copy of the data, in memory. The emulated CPU cannot run the plugins for erasure codes.
        printf 'osd_objectstore = memstore\nmemstore_device_bytes = 200000000\nmon_data_avail_crit = 0\n'
        printf 'osd_pool_default_size = 1\nosd_pool_default_pg_autoscale_mode = off\nosd_crush_chooseleaf_type = 0\n'
        printf 'osd_%s_update_on_start = false\n' crush class
        printf 'osd_erasure_code_plugins =\nerasure_code_dir = %s/ceph/erasure-code\n' "$libraries"
    } >$CEPH_CONF
}

start() {
    use_ceph
    modprobe -a crc32c_generic ceph || modprobe ceph
    mkdir -p $state/mon $state/osd $state/mds
    configure
    monmaptool --create --fsid $cluster --addv a '[v1:127.0.0.1:6789]' $state/monmap
    ceph-mon --id a --mkfs --monmap $state/monmap
    ceph-mon --id a
    # Python starts slowly under emulation, so one run takes all the commands.
    printf '%s\n' "osd create $cluster" 'osd crush add osd.0 1 root=default' 'osd pool create files 1' \
        'osd pool create names 1' 'osd pool create images 1' 'fs new cephfs names files' | tell_monitor
    ceph-osd --id 0 --mkfs --osd-uuid $cluster
    ceph-osd --id 0
    ceph-mds --id a
    until tell_monitor mds stat | grep -q up:active; do sleep 1; done
}

map_image() {
    use_ceph
    modprobe rbd
    rbd create --size 32M --image-feature layering images/disk
    echo '127.0.0.1:6789 name=admin images disk -' >/sys/bus/rbd/add_single_major
    echo /dev/rbd0
}

case ${1-}/$# in
# The cluster must outlive the caller's mount namespace.
start/1) exec timeout 300 nsenter --target 1 --mount "$0" start-here ;;
start-here/1) start >$state.log 2>&1 || { cat $state.log >&2 && exit 1; } ;;
pause/1) kill -STOP "$(cat $state/osd.pid)" "$(cat $state/mds.pid)" ;;
resume/1) kill -CONT "$(cat $state/osd.pid)" "$(cat $state/mds.pid)" ;;
image/1) map_image ;;
evict/1) use_ceph && tell_monitor tell mds.a client evict ;;
stop/1) cat $state/*.pid | xargs kill -KILL && rm -r $state ;;
*) usage ;;
esac
