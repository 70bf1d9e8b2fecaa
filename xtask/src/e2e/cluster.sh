# Sourced by node.sh and csi.sh: brings up a one-node cluster on the guest's loopback, with these images.
[[ ${SCENARIOS_IN_GUEST-} ]] || { echo "this runs only in a guest"; exit 1; }
mount --make-rshared /
truncate -s 2G /run/disk
mkfs.ext4 -q /run/disk
modprobe -a loop ext4
mount -o loop /run/disk /var/lib
mount -t tmpfs logs /var/log
mkdir -p /etc/cni/net.d /var/lib/mountscope/volumes
echo "127.0.0.1 localhost $HOSTNAME" >/etc/hosts
# Pods reach the API server at the address of its Service, and there is no kube-proxy to lead them there.
busybox ip address add 10.96.0.1/32 dev lo
# No pod uses it. Without one, the node never reports Ready.
echo '{"cniVersion": "0.4.0", "name": "none", "plugins": [{"type": "loopback"}]}' >/etc/cni/net.d/none.conflist

cat >containerd.toml <<CONFIG
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:1"
disable_apparmor = true
stream_server_address = "127.0.0.1"
CONFIG
containerd --config containerd.toml >containerd.log 2>&1 &
etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
  --listen-peer-urls http://127.0.0.1:2380 >etcd.log 2>&1 &

certify() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "$@" 2>/dev/null; }
certify -subj /CN=authority -keyout ca-key.pem -out ca.pem
certify -subj /CN=e2e -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca-key.pem \
  -addext subjectAltName=IP:10.96.0.1 -addext basicConstraints=CA:FALSE
openssl ec -in key.pem -pubout -out public.pem 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens.csv
export KUBECONFIG=$work/kubeconfig
cat >"$KUBECONFIG" <<CONFIG
{"apiVersion": "v1", "kind": "Config", "current-context": "e2e",
 "clusters": [{"name": "e2e", "cluster": {"server": "https://10.96.0.1", "certificate-authority": "$work/ca.pem"}}],
 "users": [{"name": "e2e", "user": {"token": "$token"}}],
 "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": "e2e"}}]}
CONFIG
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 10.96.0.1 --secure-port 443 --advertise-address 10.96.0.1 \
  --endpoint-reconciler-type none --authorization-mode RBAC --kubelet-preferred-address-types Hostname \
  --tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file tokens.csv --allow-privileged --enable-priority-and-fairness=false \
  --service-account-issuer https://127.0.0.1 --service-account-key-file public.pem --service-account-signing-key-file key.pem \
  --service-cluster-ip-range 10.96.0.0/24 >apiserver.log 2>&1 &

for image in "$@"; do
  expect "containerd has $(basename "$image")" ctr -n k8s.io images import "$image"
done
api() { curl -sf --cacert "$work/ca.pem" -H "Authorization: Bearer $token" "https://10.96.0.1$1" "${@:2}"; }
expect "the API server is ready" api /readyz

cat >kubelet.yaml <<CONFIG
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 127.0.0.1
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
resolvConf: ""
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
volumeStatsAggPeriod: 10s
# A container that has been killed is started again at once.
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 1s}
evictionHard: {memory.available: 10Mi}
imageGCHighThresholdPercent: 100
CONFIG
start_kubelet() {
  kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --root-dir "$kubelet_root" --node-ip 10.96.0.1 >>kubelet.log 2>&1 &
  kubelet=$!
}
start_kubelet
alone=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port=0)
kube-scheduler "${alone[@]}" >scheduler.log 2>&1 &
kube-controller-manager "${alone[@]}" --root-ca-file ca.pem \
  --controllers daemonset,persistentvolume-binder,resourcequota,root-ca-cert-publisher,serviceaccount >controllers.log 2>&1 &
is_ready() { api "$1" | jq -e 'any(.items[] | select(.metadata.deletionTimestamp | not) | .status.conditions[]?; .type == "Ready" and .status == "True")'; }
expect "the node is ready" is_ready /api/v1/nodes

ours=/api/v1/namespaces/mountscope/pods
is_empty() { api "$1" | jq -e '.items == []'; }
daemon() { curl -sS --fail-with-body --unix-socket /run/mountscope/api.sock "$@"; }
# The daemon's events, through the container log, as a pipeline would get them.
stream() { cut -d' ' -f2- /var/log/pods/mountscope_*/mountscope/*.log | sed -n 's/^stdout F //p'; }
is_logged() { stream | jq -es "any($1)"; }
is_silent() {
  stream >events.jsonl
  jq -r 'select(.level != "info" or .type == "alert") | .message' events.jsonl >loud.txt
  cat loud.txt
  [[ -s events.jsonl && ! -s loud.txt ]]
}
