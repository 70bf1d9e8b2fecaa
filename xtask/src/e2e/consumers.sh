# consumers.sh DEB: the packaged daemon with real consumers, in private namespaces.
source "$(dirname "$0")/common.sh"
source "$checkout/xtask/src/e2e/dashboard.sh"
busybox ip link set lo up
dpkg-deb --extract "$1" root
expect "the package has its man pages" test -f root/usr/share/man/man1/mountscope-run.1.gz
sed "s|=/usr/bin/|=$work/root/usr/bin/|" root/usr/lib/systemd/system/mountscope.service >mountscope.service
unit_is_sound() { systemd-analyze verify --man=no ./mountscope.service 2>&1 | { ! grep mountscope; }; }
timeout_seconds=0 expect "systemd-analyze accepts the unit" unit_is_sound
timeout_seconds=0 expect "the alert rules pass their tests" \
  promtool test rules "$checkout/deploy/prometheus/rules.test.yaml"
dashboard_test >dashboard.test.yaml
timeout_seconds=0 expect "the dashboard's panels give the right answers" promtool test rules dashboard.test.yaml

OTEL_EXPORTER_OTLP_COMPRESSION=gzip root/usr/bin/mountscope run --socket api.sock --scope namespace --metrics :9470 --otlp http://127.0.0.1:4318 >events 2>daemon.log &
daemon=$!
expect "the daemon is healthy" curl -sf http://127.0.0.1:9470/healthz
expect "it answers over IPv6 too" curl -sf "http://[::1]:9470/healthz"
uid=0f3a1b2c-1111-2222-3333-444455556666
volume=pods/$uid/volumes/kubernetes.io~empty-dir/cache
mkdir -p $volume
mount -t tmpfs cache "$work/$volume"
umount $volume
! umount $volume 2>/dev/null

expect "the daemon notices that no collector runs" grep -q 'cannot send events' daemon.log
agent=$(find "$(dirname "$(command -v pip)")/.." -name rotel-agent -type f)
"$agent" start --otlp-http-endpoint 127.0.0.1:4318 --otlp-grpc-endpoint 127.0.0.1:4317 --exporter blackhole \
  --debug-log logs --debug-log-verbosity detailed >collector.log 2>&1 &
for text in "k8s.pod.uid.*$uid" 'k8s.volume.name.*cache' 'system.filesystem.type.*tmpfs' 'service.name.*mountscope' "mount.removed $work/$volume"; do
  expect "the collector, started late, has $text" grep -q "$text" collector.log
done

OTEL_EXPORTER_OTLP_PROTOCOL=grpc OTEL_EXPORTER_OTLP_COMPRESSION=GZIP OTEL_EXPORTER_OTLP_TIMEOUT=0 OTEL_SERVICE_NAME=over-grpc \
  OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4317 root/usr/bin/mountscope run --socket grpc.sock --scope namespace >/dev/null 2>grpc.log &
expect "the collector has events over gRPC" grep -q 'service.name.*over-grpc' collector.log

lints() { curl -sf http://127.0.0.1:9470/metrics | promtool check metrics; }
timeout_seconds=0 expect "promtool accepts the metrics" lints
cat >prometheus.yaml <<CONFIG
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [$checkout/deploy/prometheus/rules.yaml]
scrape_configs: [{job_name: mountscope, static_configs: [{targets: ["127.0.0.1:9470"]}]}]
CONFIG
prometheus --config.file prometheus.yaml --storage.tsdb.path data --web.listen-address 127.0.0.1:9090 >prometheus.log 2>&1 &
query() { curl -sf http://127.0.0.1:9090/api/v1/query --data-urlencode "query=$1"; }
has_one() { query "$1" | jq -e '.data.result[0].value[1] == "1"'; }
expect "Prometheus has scraped the unmount" has_one 'mountscope_call_duration_seconds_count{syscall="umount2",fstype="tmpfs"}'
dashboard_queries '.*' '.*' >queries
all_run() { while read -r line; do query "$line" || { echo "$line"; return 1; }; done <queries; }
timeout_seconds=0 expect "Prometheus runs each query of the dashboard" all_run
names_exist() {
  for name in $(grep -oE '(mountscope|process)_[a-z_]+' queries | sed -E 's/_(bucket|count|sum)$//'); do
    grep -rqF "\"$name\"" "$checkout/agent/crates/engine/src/metrics" || { echo "$name"; return 1; }
  done
}
timeout_seconds=0 expect "the dashboard's metrics exist" names_exist
kill $daemon
expect "the rule for a daemon that is down notices" has_one 'ALERTS{alertname="MountscopeDown"}'
expect "and so does the dashboard" has_one "$(dashboard_queries '.*' '.*' 'Daemons down')"
