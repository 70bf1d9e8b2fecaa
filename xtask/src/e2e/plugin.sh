# plugin.sh IMAGE...: a staged volume of another driver breaks, and the kubectl plugin finds, explains and repairs it.
here=$(dirname "$(readlink -f "$0")")
source "$here/common.sh"
timeout_seconds=400 pause=1 kubelet_root=/var/lib/kubelet
more_logs='/var/log/pods/mountscope_*/*/*.log'
source "$here/cluster.sh"

# says CODE PATTERN ARGUMENTS...: the plugin exits with CODE, and prints a line that matches. The guest is emulated,
# so its node gets more time than a real one.
says() {
  local code=0
  kubectl mountscope "${@:3}" --timeout 2m >said.log 2>&1 || code=$?
  cat said.log
  ((code == $1)) && grep -qE "$2" said.log
}
at_once() { timeout_seconds=0 expect "$@" && cat last.log; }

at_once "a cluster without the agent gets one sentence" says 1 'has no mountscope agent: install it' doctor
# The release's name is in the agent's label, so the plugin cannot know that. Under emulation, many a routine
# call would be logged for being slow.
helm install storage "$checkout/deploy/helm/mountscope" --namespace mountscope --create-namespace --set 'extraArgs={--slow=1m}'
mkdir -p /run/data/uploads
echo kept >/run/data/uploads/file
modprobe fuse
python3 "$here/staging_driver.py" $kubelet_root /run/data >driver.log 2>&1 &
driver=$!
expect "the agent is ready" is_ready $ours
expect "it has loaded its probes" is_logged '.type == "ready"'

pod() {
  cat <<POD
---
apiVersion: v1
kind: Pod
metadata: {name: $1, namespace: shop}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  tolerations: [{operator: Exists}]
  containers: [{name: app, image: localhost/busybox:1, volumeMounts: [{name: data, mountPath: /data}]}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: uploads}}]
POD
}
kubectl create namespace shop
expect "the namespace has its service account" api /api/v1/namespaces/shop/serviceaccounts/default
kubectl apply -f - <<OBJECTS
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: staging.example.com}
spec: {attachRequired: false}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: pv-uploads}
spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteMany], csi: {driver: staging.example.com, volumeHandle: uploads}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: uploads, namespace: shop}
spec: {volumeName: pv-uploads, accessModes: [ReadWriteMany], resources: {requests: {storage: 1Mi}}}
$(pod web-0)
$(pod web-1)
OBJECTS
reads() { [ "$(kubectl -n shop exec "$1" -- /busybox cat /data/file)" = kept ]; }
for name in web-0 web-1; do
  expect "the pod $name is ready" is_ready "/api/v1/namespaces/shop/pods?fieldSelector=metadata.name=$name"
done
at_once "its volume is staged" grep /globalmount /proc/1/mountinfo
expect "the staging mount has its driver and its volume" \
  is_logged '.type == "mount.added" and .process.comm == "bindfs" and .volume.driver == "staging.example.com" and .volume.name == "pv-uploads"'
has_setup() {
  stream | jq -c 'select(.type == "container.setup") | [.pod.name, .container.name, .setup.new_root, .setup.elapsed_ns]' | tee setups.log
  grep -q '^\["web-0","app",true' setups.log
}
timeout_seconds=30 expect "a container's set-up is one event, with its pod" has_setup
cat setups.log
at_once "doctor finds nothing" says 0 '^Nothing is wrong. Looked at .* on 1 node' doctor
at_once "volumes has the claim" says 0 "^$HOSTNAME +shop/uploads +shop/web-0 \+1 +fuse +ok" volumes -n shop
has_no_routine_calls() {
  stream | jq -c 'select(.call.source == "/proc/self/exe" or .call.source == "/dev/null" or .call.syscall == "open_tree")' >routine.jsonl &&
    ! grep . routine.jsonl
}
at_once "starts, execs and health checks have logged no call" has_no_routine_calls
timeout_seconds=0 expect "staging has caused no alert and no warning" is_silent

server_of_the_volume() { pgrep --full '^bindfs /run/data/uploads '; }
server=$(server_of_the_volume)
kill -STOP "$server"
kubectl -n shop exec web-0 -- /busybox cat /data/file >/dev/null 2>&1 &
expect "blocked has the pod that waits" says 0 "^$HOSTNAME .* shop/web-0 \(app\) .* claim uploads" blocked pvc/uploads -n shop
cat last.log
kill -KILL "$server"
expect "doctor has one row for the claim and both pods" \
  says 32 "^$HOSTNAME +shop/web-0 \+1 +shop/uploads +disconnected: FUSE server bindfs.* UTC$" doctor --bundle bundle.tar.gz
cat last.log
bundle_has() { tar -xOf bundle.tar.gz "mountscope-bundle/nodes/$HOSTNAME/$1" | grep "$2" | tail -n 1 | cut -c1-200; }
at_once "the bundle has the node's table" bundle_has mountinfo globalmount
at_once "the bundle has the node's events" bundle_has events.jsonl '"fuse_disconnected"'
at_once "another namespace is well" says 0 '^Nothing is wrong in the namespace mountscope' doctor -n mountscope
at_once "why names the cause" says 0 'fuse_server bindfs.*SIGKILL.*not ok' why pvc/uploads -A
at_once "fix has nothing healthy to give the pods yet" says 32 'disconnected' fix pvc/uploads -n shop --yes

kill -HUP $driver
expect "the driver has mounted the volume afresh" grep -q 'mounted afresh' driver.log
cannot_read() { ! reads "$1"; }
at_once "the pod's copy is still dead" cannot_read web-0
at_once "doctor offers the repair" says 32 'From here +kubectl mountscope fix pod/web-0 -n shop' doctor
at_once "fix only plans" says 32 '^rebind planned' fix pod/web-0 -n shop
at_once "fix repairs one pod" says 0 '^rebind done' fix pod/web-0 -n shop --yes
at_once "that pod reads again" reads web-0
at_once "the other was left alone" cannot_read web-1
at_once "fix repairs the claim" says 0 '^rebind done' fix pvc/uploads -n shop --yes
at_once "the other reads again" reads web-1
expect "doctor finds nothing again" says 0 '^Nothing is wrong' doctor

kubectl -n shop delete pods --all
is_unstaged() { ! grep /globalmount /proc/1/mountinfo; }
expect "kubelet has unstaged the volume" is_unstaged
at_once "nothing is left behind" says 0 '^Nothing is wrong' doctor

kubectl apply -f - <<OBJECTS
apiVersion: v1
kind: Node
metadata: {name: lost, labels: {kubernetes.io/os: linux}}
---
apiVersion: v1
kind: Node
metadata: {name: windows, labels: {kubernetes.io/os: windows}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: reader}
rules: [{apiGroups: [""], resources: [nodes, pods], verbs: [get, list]}, {apiGroups: [apps], resources: [daemonsets], verbs: [list]}]
OBJECTS
at_once "a Linux node without a kubelet is the only silent one" says 33 '^No answer from 1 node$' doctor
kubectl create clusterrolebinding reader --clusterrole reader --serviceaccount shop:default
kubectl config set-credentials reader --token "$(kubectl -n shop create token default)"
kubectl config set-context reader --cluster e2e --user reader
at_once "a refused exec gets one sentence" says 1 'for `create` on pods/exec in the namespace mountscope' doctor --context reader
