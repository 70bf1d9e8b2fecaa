# Runs the job, reports its exit code and ends the guest. The host reads the serial ports.
stdout=/dev/ttyS1 stderr=/dev/ttyS2 status=/dev/ttyS3
busybox=/run/guest/busybox

# Turns off the translation of newlines, after waiting for all that was written to be sent.
settle_ports() {
    for port in $stdout $stderr $status; do
        $busybox stty -F $port -opost
    done
}

# Neither syncs nor unmounts, either of which could wait for a dead server.
finish() {
    echo "$1" >$status
    settle_ports
    echo b >/proc/sysrq-trigger
}

# A process that drops the last reference to a dead mount as it exits never becomes a zombie, so
# `wait` would not return. Its exit code is in procfs by then. This starts no processes, which
# would show in what the job traces.
finish_if_stuck_exiting() {
    pid=$1 pf_exiting=4
    while ! read -r -t 2 _ <&6; do
        read -r stat <"/proc/$pid/stat" || return
        set -- ${stat##*) }
        flags=$7 wait_status=${50}
        if [ $((flags & pf_exiting)) != 0 ]; then
            signal=$((wait_status & 127))
            finish $((signal ? 128 + signal : wait_status >> 8))
        fi
    done
}

$busybox mkfifo /run/guest/never
exec 3>$stdout 4>$stderr 5>$status 6<>/run/guest/never
settle_ports

# The job runs in the foreground, because a shell makes background jobs ignore SIGINT.
(
    read -r job _ </proc/self/stat
    # Orphaned, so that the job has no child that it did not start.
    (finish_if_stuck_exiting "$job" &)
    exec /run/guest/job </dev/null >&3 2>&4 3>&- 4>&- 5>&- 6>&-
)
finish $?
