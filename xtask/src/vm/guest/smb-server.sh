#!/bin/sh
# The kernel's SMB server on a guest's loopback, and outages of it.
set -eu

state=/run/smb-server

usage() {
    cat >&2 <<END
usage: smb-server start    serve $state/share as //127.0.0.1/share, to the user "tester" with the password "CANARY"
       smb-server drop     discard what is sent to it
       smb-server heal     end that outage
END
    exit 2
}

start() {
    [ ! -e $state/config ] || return 0
    modprobe -a ksmbd cifs nls_utf8 nf_tables
    mkdir -p $state/share
    printf '[global]\n[share]\npath = %s/share\nread only = no\n' $state >$state/config
    touch $state/users
    ksmbd.adduser -i $state/users -a tester -p CANARY >/dev/null
    ksmbd.mountd -c $state/config -u $state/users >/dev/null 2>&1
    # Port 445 is 01BD, and the state 0A is LISTEN.
    until grep -qs ':01BD [0:]* 0A' /proc/net/tcp /proc/net/tcp6; do sleep 0.2; done
}

case ${1-}/$# in
# The server must outlive the caller's mount namespace.
start/1) exec nsenter --target 1 --mount "$0" start-here ;;
start-here/1) start ;;
drop/1)
    nft 'add table ip smb; add chain ip smb input { type filter hook input priority 0; }'
    nft 'add rule ip smb input tcp dport 445 drop'
    ;;
heal/1) nft 'add table ip smb; delete table ip smb' ;;
*) usage ;;
esac
