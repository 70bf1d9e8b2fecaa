# Sourced by node.sh, after faults.sh: a running pod's NFS volume goes stale, and is repaired without a restart.
exported=/run/nfs-server/export/repaired
# Makes the directory anew, so that every mount of it is stale.
fill() {
  rm -rf $exported
  mkdir -p $exported/part
  echo "$1" | tee $exported/file >$exported/part/file
}
fill 0
claimed_by_a_pod repaired "nfs: {server: 127.0.0.2, path: /repaired}, mountOptions: [vers=4.2, actimeo=1]" |
  sed 's|mountPath: /data}|&, {name: data, mountPath: /part, subPath: part, readOnly: true}|' | kubectl apply -f -
reads() { [ "$(kubectl exec repaired -- /busybox cat /data/file /part/file | xargs)" = "$1 $1" ]; }
expect "the pod repaired reads its volume and its subPath" reads 0

is_stale() { [[ $(kubectl exec repaired -- /busybox stat -f /data 2>&1) == *Stale* ]]; }
# As a driver does when it is restarted.
break_and_mount_afresh() {
  local volume
  volume=$(volume_of repaired)
  fill "$1"
  expect "its volume is stale" is_stale
  umount -c -l "$volume"
  mount -t nfs -o vers=4.2,actimeo=1 127.0.0.2:/repaired "$volume"
}

break_and_mount_afresh 1
fixes() { kubectl -n mountscope exec ds/mountscope -- mountscope fix --timeout 60s --pvc repaired-data --yes | tee fix.log; }
timeout_seconds=0 expect "fix, through kubectl exec, leaves nothing to fix" fixes
cat fix.log
timeout_seconds=0 expect "the pod reads both again" reads 1
expect "the repair is an Event on the pod" has_event repaired RebindDone

helm upgrade mountscope "$checkout/deploy/helm/mountscope" --namespace mountscope --reuse-values --set 'autoFix={rebind,unmount}'
fixes_unasked() { api $ours | jq -e '.items | length == 1 and any(.[0].spec.containers[0].env[]; .name == "MOUNTSCOPE_AUTO_FIX")' && is_ready $ours; }
expect "the daemon runs with autoFix" fixes_unasked
# Its pod is ready while it still loads its probes, which takes long under emulation.
expect "it has started" watches
break_and_mount_afresh 2
expect "the pod reads both again, with nobody having asked" reads 2
is_read_only() { ! kubectl exec repaired -- /busybox touch /part/new; }
timeout_seconds=0 expect "its subPath is still read-only" is_read_only
never_restarted() { api /api/v1/namespaces/default/pods/repaired | jq -e '.status.containerStatuses[0].restartCount == 0'; }
timeout_seconds=0 expect "its container was never restarted" never_restarted
