#!/bin/sh
# The kernel's NFS server on a guest's loopback, and outages of it.
set -eu

state=/run/nfs-server
export_root=$state/export
ports='{ 111, 2049, 20048 }'

usage() {
    cat >&2 <<END
usage: nfs-server start             serve $export_root on 127.0.0.1 to 127.0.0.9
       nfs-server stop              refuse NFS connections on all of them, until the next start
       nfs-server mount ADDRESS TARGET [OPTIONS]
       nfs-server drop ADDRESS      discard what is sent to one address
       nfs-server refuse ADDRESS    reset its connections, and refuse new ones
       nfs-server heal [ADDRESS]    end the outage of one address, or of all
       nfs-server revoke            admit no client any more, until \`admit\`
The export is ADDRESS:/ in NFS 4, and ADDRESS:$export_root in NFS 3, which needs nolock.
END
    exit 2
}

admit() {
    exportfs -i -o rw,fsid=0,insecure,no_root_squash,no_subtree_check 127.0.0.0/8:$export_root
}

set_up() {
    modprobe -a nfsd nfsv3 nfsv4 nf_tables nft_reject_ipv4
    mkdir -p $export_root /run/rpcbind /var/lib/nfs/v4recovery
    touch /var/lib/nfs/etab /var/lib/nfs/rmtab
    grep -q ^_rpc: /etc/passwd || echo '_rpc:x:990:990::/run/rpcbind:/bin/false' >>/etc/passwd
    chown _rpc /run/rpcbind
    mount -t nfsd nfsd /proc/fs/nfsd
    echo 10 >/proc/fs/nfsd/nfsv4gracetime
    rpcbind
    admit
    rpc.mountd --port 20048
    nft -f - <<END
table ip outages {
    set drop_to { type ipv4_addr; }
    set refuse_to { type ipv4_addr; }
    chain input {
        type filter hook input priority filter;
        ip daddr @drop_to th dport $ports drop
        ip daddr @refuse_to tcp dport $ports reject with tcp reset
    }
}
END
    touch $state/set-up
}

start() {
    mkdir -p $state
    [ -e $state/set-up ] || set_up
    read -r threads </proc/fs/nfsd/threads
    [ "$threads" = 0 ] || return 0
    # Higher addresses are left to the scenarios' relays.
    rpc.nfsd $(seq -f '--host=127.0.0.%g' 9) 4
    # This fails if the server saw for itself that no client has anything to reclaim.
    { echo Y >/proc/fs/nfsd/v4_end_grace; } 2>/dev/null || true
}

# With a host name for each address, or NFS 4 would see one server and share a connection to it.
mount_from() {
    case ,$3, in
    *vers=3,*) source=$1:$export_root options=nolock,$3 ;;
    *) source=$1:/ options=$3 ;;
    esac
    unshare --uts sh -ec 'echo "client-of-$1" >/proc/sys/kernel/hostname; shift; exec "$@"' - \
        "$1" mount -t nfs -o "$options" "$source" "$2"
}

# Adding first, because deleting an absent element is an error.
heal() {
    for set in drop_to refuse_to; do
        if [ $# = 0 ]; then
            echo "flush set ip outages $set"
        else
            echo "add element ip outages $set { $1 }; delete element ip outages $set { $1 }"
        fi
    done | nft -f -
}

case ${1-}/$# in
start/1)
    # The server must outlive the caller's mount namespace. Callers take turns.
    exec nsenter --target 1 --mount flock --close $state.lock "$0" start-here
    ;;
start-here/1) start ;;
stop/1) exec nsenter --target 1 --mount rpc.nfsd 0 ;;
revoke/1) exec nsenter --target 1 --mount exportfs -ua ;;
admit/1) exec nsenter --target 1 --mount "$0" admit-here ;;
admit-here/1) admit ;;
mount/[34]) mount_from "$2" "$3" "${4-vers=4.2}" ;;
drop/2 | refuse/2) nft add element ip outages "$1_to" "{ $2 }" ;;
heal/[12]) shift && heal "$@" ;;
*) usage ;;
esac
