# node.sh IMAGE...: our own manifests, chart and image, under a real kubelet and containerd.
here=$(dirname "$(readlink -f "$0")")
source "$here/common.sh"
timeout_seconds=400 pause=1 kubelet_root=/var/lib/elsewhere/kubelet
more_logs='/var/log/pods/mountscope_*/*/*.log'
source "$here/cluster.sh"

# Fast calls in containers are logged too, as only their cgroups can name those.
kubectl kustomize "$checkout/deploy/kubernetes/executor" | sed 's/^\( *\)- run$/&\n\1- --calls=all/' | kubectl apply -f -
expect "the DaemonSet's pod is ready" is_ready $ours
traces() { daemon http://localhost/metrics | grep -Fx 'mountscope_feature_on{feature="calls"} 1'; }
timeout_seconds=0 expect "its probes are on" traces
sees_the_host() { diff <(daemon 'http://localhost/v1/mounts?format=mountinfo') /proc/1/mountinfo; }
expect "its table is the host's" sees_the_host
scratch=/var/lib/mountscope/volumes/scratch
daemon http://localhost/v1/mount -d "{\"fstype\": \"tmpfs\", \"target\": \"$scratch\"}"
timeout_seconds=0 expect "its executor mounts on the host" mountpoint $scratch

kubectl apply -f - <<POD
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {app.conf: hello}
---
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  tolerations: [{operator: Exists}]
  containers:
    - name: app
      image: localhost/busybox:1
      volumeMounts:
        - {name: settings, mountPath: /app.conf, subPath: app.conf}
        - {name: cache, mountPath: /cache}
  volumes:
    - {name: settings, configMap: {name: settings}}
    - {name: cache, emptyDir: {medium: Memory}}
POD
expect "the workload is ready" is_ready /api/v1/namespaces/default/pods
uid=$(api /api/v1/namespaces/default/pods/web | jq -r .metadata.uid)
kubectl delete pod web --wait=false

logged() { is_logged ".pod.uid == \"$uid\" and $1"; }
named='.pod.name == "web" and .pod.namespace == "default"'
expect "the emptyDir's mount has its pod" logged '.type == "mount.added" and .volume == {name: "cache", plugin: "empty-dir"} and .mount.fstype == "tmpfs"'
expect "the subPath's mount has its pod" logged '.type == "mount.added" and .volume.name == "settings" and .container.name == "app"'
for volume in cache settings; do
  expect "the unmount of $volume has the pod's name" logged ".type == \"mount.removed\" and .volume.name == \"$volume\" and $named"
done
expect "the unmount of the container's root has its name" logged ".type == \"mount.removed\" and .mount.fstype == \"overlay\" and .container.name == \"app\" and $named"
expect "kubelet's unmount is traced" logged '.type == "call" and .call.syscall == "umount2"'
expect "a call is named by its caller's cgroup" logged '.type == "call" and .call.syscall == "pivot_root"'

has_no_mounts_of() { ! grep -q "$1" /proc/1/mountinfo; }
count() { wc -l </proc/1/mountinfo; }
expect "the workload's mounts have gone" has_no_mounts_of "$uid"
only_ours_runs() { (($(grep -c '/rootfs ' /proc/1/mountinfo) == 2)); }
expect "only the daemon's containers are left" only_ours_runs
timeout_seconds=0 expect "a pod's whole life has caused no alert and no warning" is_silent

kubectl -n mountscope delete daemonset,resourcequota,pods --all
expect "the pod of the kustomize path has gone" is_empty $ours
helm install mountscope "$checkout/deploy/helm/mountscope" --namespace mountscope --create-namespace \
  --set 'executor.allowUnder={/var/lib/mountscope/volumes}'
expect "the chart's pod is ready" is_ready $ours
expect "only the daemon's containers are left" only_ours_runs
before=$(count)
is_flat() { (($(count) == before)); }
for round in $(seq "${SCENARIO_ROUNDS:-15}"); do
  kubectl -n mountscope delete pods --all
  expect "restart $round is ready" is_ready $ours
  expect "the host still has $before mounts" is_flat
done
expect "the table is the host's again" sees_the_host
source "$here/faults.sh"
source "$here/repair.sh"
