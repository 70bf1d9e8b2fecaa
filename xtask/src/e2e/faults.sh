# Sourced by node.sh, once the chart is installed: breaks the volumes of running pods, and looks where people look.
watches() { daemon http://localhost/metrics | grep -Fx 'mountscope_feature_on{feature="kubernetes"} 1'; }
expect "it watches the pods with its service account" watches

PATH+=:/run/guest/bin
nfs-server start
truncate -s 64M /run/volume
mkdir /run/files
touch /run/files/{1..2000}
mkfs.ext4 -q -e remount-ro -d /run/files /run/volume
disk=$(losetup --find --show /run/volume)

# claimed_by_a_pod NAME SOURCE [SECURITY_CONTEXT]: a PersistentVolume, its claim NAME-data, and the pod NAME.
claimed_by_a_pod() {
  cat <<OBJECTS
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: pv-$1}
spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], $2}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: $1-data}
spec: {volumeName: pv-$1, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  hostNetwork: true
  securityContext: {${3-}}
  tolerations: [{operator: Exists}]
  containers: [{name: app, image: localhost/busybox:1, volumeMounts: [{name: data, mountPath: /data}]}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: $1-data}}]
OBJECTS
}
here_only="{required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}"
{
  claimed_by_a_pod files "nfs: {server: 127.0.0.2, path: /}, mountOptions: [vers=4.2]"
  claimed_by_a_pod db "local: {path: $disk, fsType: ext4}, nodeAffinity: $here_only" "fsGroup: 2000"
} | kubectl apply -f -

cat >prometheus.yaml <<CONFIG
global: {scrape_interval: 5s, scrape_timeout: 5s}
scrape_configs: [{job_name: mountscope, honor_labels: true, static_configs: [{targets: ["127.0.0.1:9470"]}]}]
CONFIG
prometheus --config.file prometheus.yaml --storage.tsdb.path data --web.listen-address 127.0.0.1:9090 >prometheus.log 2>&1 &
has_health() {
  curl -sf http://127.0.0.1:9090/api/v1/query --data-urlencode "query=mountscope_volume_health{namespace=\"default\",persistentvolumeclaim=\"$1-data\"}" |
    jq -e --arg health "$2" '[.data.result[].metric.health] | length == 1 and (.[0] | test("^(\($health))$"))'
}
for pod in files db; do
  expect "the pod $pod is ready" is_ready "/api/v1/namespaces/default/pods?fieldSelector=metadata.name=$pod"
  expect "Prometheus has the claim of $pod as ok" has_health $pod ok
done
source "$here/dashboard.sh"
# panel_has POD TITLE: each query of that panel of the dashboard has data for the pod's claim.
panel_has() {
  local query queries
  queries=$(dashboard_queries default "$1-data" "$2") || return
  while read -r query; do
    curl -sf http://127.0.0.1:9090/api/v1/query --data-urlencode "query=$query" | jq -e '.data.result != []' || return
  done <<<"$queries"
}
for title in 'Health and volume' 'Tasks that wait' 'Oldest wait' Errors Requests; do
  expect "the dashboard's panel $title has the claim of db" panel_has db "$title"
done
writes_and_has_latency() { kubectl exec db -- /busybox dd if=/dev/zero of=/data/1 count=1 conv=fsync && panel_has db Latency; }
expect "the dashboard has the latency of its writes" writes_and_has_latency
shows_walk() {
  kubectl -n mountscope exec ds/mountscope -- mountscope why --timeout 60s --json --pod db | tee why.log |
    jq -e '.timeline | any(.kind == "ownership" and .files >= 2000 and .process.comm == "kubelet") and last.kind == "container"'
}
expect "the timeline of db has kubelet's walk for fsGroup, and ends with its container" shows_walk
jq -r '.timeline[] | "\(.start) \(.kind): \(.duration_ns / 1e6) ms"' why.log
our_events='/apis/events.k8s.io/v1/events?fieldSelector=reportingController=mountscope'
timeout_seconds=0 expect "healthy pods have no Event of ours" is_empty "$our_events"

describes() { kubectl describe "$1" | grep -E "Warning +$2 .* mountscope .*$3"; }
doctor_names() {
  kubectl -n mountscope exec ds/mountscope -- mountscope doctor --timeout 60s | tee doctor.log || true
  grep -EA12 "^($2): " doctor.log | grep -A3 "Pods  *default/$1$" | grep "Claims  *default/$1-data$"
}
has_event() { api "$our_events" | jq -e --arg pod "$1" --arg reason "$2" 'any(.items[]; .regarding.name == $pod and .reason == $reason)'; }
# shows POD HEALTH REASON WORDS
shows() {
  expect "the pod $1 has an Event" has_event "$1" "$3"
  timeout_seconds=0 expect "kubectl describe pod $1 shows the cause" describes "pod/$1" "$3" "$4"
  cat last.log
  expect "kubectl describe pvc $1-data shows it too" describes "pvc/$1-data" "$3" "$4"
  expect "Prometheus has the claim of $1 as $2" has_health "$1" "$2"
  expect "the dashboard has its finding" panel_has "$1" 'Open findings'
  timeout_seconds=0 expect "doctor, through kubectl exec, names the pod $1 and its claim" doctor_names "$1" "$2"
}

nfs-server drop 127.0.0.2
shows files unresponsive NfsUnresponsive 'NFS server 127.0.0.2'
timeout_seconds=0 expect "the other claim is still ok" has_health db ok
nfs-server heal
expect "the claim of files is ok again" has_health files ok

volume_of() { cut -d' ' -f5 /proc/1/mountinfo | grep "/pods/.*/volumes/.*/pv-$1$"; }
filler=$(volume_of db)/filler
dd if=/dev/zero of="$filler" bs=64k conv=fsync 2>/dev/null || true
shows db full Full 'no space left'
explains_claim() { kubectl -n mountscope exec ds/mountscope -- mountscope why --timeout 60s --pvc db-data | tee why.log; grep '^full: ' why.log; }
timeout_seconds=0 expect "why finds the claim by its bare name" explains_claim
rm "$filler"
expect "the claim of db is ok again" has_health db ok

umount "$(volume_of files)"
shows files unbacked Unbacked 'nothing is mounted'

# All but the start of the disk goes, so its filesystem cannot write its journal.
truncate -s 1M /run/volume
losetup --set-capacity "$disk"
cannot_write() { ! kubectl exec db -- /busybox sh -c '/busybox touch /data && /busybox sync && /busybox touch /data'; }
expect "the pod db can no longer write" cannot_write
# Some kernels shut an ext4 down after an error, and others make it read-only.
shows db 'failed|read_only' FilesystemFailed "filesystem on $disk"
cat doctor.log
# The time from each alert until the API server had its Event, which it keeps in whole seconds.
api "$our_events" | jq -r '.items[] | "\(.regarding.name): raised \(.eventTime), stored \(.metadata.creationTimestamp)"'
