#!/bin/sh
# Block devices of each kind in a guest, and real faults of them.
set -eu

state=/run/block-device
config=/sys/kernel/config
target=iqn.2027-01.test:disk
export DM_DISABLE_UDEV=1

usage() {
    cat >&2 <<END
usage: block-device make KIND     make a device, and print its path
       block-device break KIND    take its transport away
       block-device heal KIND     bring that back
KIND is iscsi or nvme. make also takes scsi, which prints two paths to one disk.
END
    exit 2
}

# Prints the devices that match, once there are so many.
await() {
    until [ "$(ls -d $2 2>/dev/null | wc -l)" -ge "$1" ]; do sleep 0.2; done
    for path in $2; do
        until [ -b "/dev/${path##*/}" ]; do sleep 0.2; done
        echo "/dev/${path##*/}"
    done
}

prepare() {
    modprobe -a configfs sd_mod "$@"
    mountpoint -q $config || mount -t configfs configfs $config
    mkdir -p $state
}

# Gives the kernel's SCSI target a disk of this name, and sets $store to its directory.
make_store() {
    store=$config/target/core/fileio_0/$1
    truncate -s 32M $state/$1
    mkdir -p $store
    echo "fd_dev_name=$state/$1,fd_dev_size=$((32 << 20))" >$store/control
    echo 1 >$store/enable
}

make_scsi() {
    prepare target_core_file tcm_loop
    make_store scsi
    for path in 1 2; do
        portal=$config/target/loopback/naa.500000000000000$path/tpgt_1
        mkdir -p $portal/lun/lun_0
        echo naa.500000000000001$path >$portal/nexus
        ln -s $store $portal/lun/lun_0/disk
    done
    await 2 '/sys/devices/tcm_loop_0/*/host*/target*/*/block/*'
}

make_nvme() {
    prepare nvmet-tcp nvme-tcp
    namespace=$config/nvmet/subsystems/disk/namespaces/1
    port=$config/nvmet/ports/1
    mkdir -p $namespace $port
    truncate -s 32M $state/nvme
    echo 1 >$config/nvmet/subsystems/disk/attr_allow_any_host
    printf %s "$(losetup --find --show $state/nvme)" >$namespace/device_path
    echo 1 >$namespace/enable
    echo tcp >$port/addr_trtype
    echo ipv4 >$port/addr_adrfam
    echo 127.0.0.1 >$port/addr_traddr
    echo 4420 >$port/addr_trsvcid
    heal_nvme
    echo nqn=disk,transport=tcp,traddr=127.0.0.1,trsvcid=4420,reconnect_delay=1 >/dev/nvme-fabrics
    await 1 '/sys/block/nvme[0-9]n1'
}

break_nvme() { rm $config/nvmet/ports/1/subsystems/disk; }
heal_nvme() { ln -s $config/nvmet/subsystems/disk $config/nvmet/ports/1/subsystems/; }

make_iscsi() {
    prepare target_core_file iscsi_target_mod iscsi_tcp nf_tables
    make_store iscsi
    portal=$config/target/iscsi/$target/tpgt_1
    mkdir -p /etc/iscsi /run/lock/iscsi
    mkdir -p $portal/lun/lun_0 $portal/np/127.0.0.1:3260
    ln -s $store $portal/lun/lun_0/disk
    echo 0 >$portal/attrib/authentication
    echo 0 >$portal/attrib/demo_mode_write_protect
    echo 1 >$portal/attrib/generate_node_acls
    echo 1 >$portal/enable
    echo "InitiatorName=$target-user" >/etc/iscsi/initiatorname.iscsi
    {
        echo 'node.conn[0].timeo.noop_out_interval = 1'
        echo 'node.conn[0].timeo.noop_out_timeout = 3'
        echo 'node.conn[0].timeo.login_timeout = 5'
        echo 'node.session.timeo.replacement_timeout = 600'
    } >/etc/iscsi/iscsid.conf
    iscsid >/dev/null 2>&1
    iscsiadm --mode node --targetname $target --portal 127.0.0.1 --op new >/dev/null
    until iscsiadm --mode node --targetname $target --login >/dev/null; do sleep 1; done
    await 1 '/sys/class/iscsi_session/*/device/target*/*/block/*'
}

break_iscsi() {
    nft 'add table ip iscsi; add chain ip iscsi input { type filter hook input priority 0; }'
    nft 'add rule ip iscsi input tcp dport 3260 drop'
}
heal_iscsi() { nft 'add table ip iscsi; delete table ip iscsi'; }

case ${1-}/${2-} in
# The devices must outlive the caller's mount namespace.
make/scsi | make/nvme | make/iscsi | break/nvme | break/iscsi | heal/nvme | heal/iscsi)
    exec timeout 120 nsenter --target 1 --mount "$0" here "$1_$2"
    ;;
here/*) "$2" ;;
*) usage ;;
esac
