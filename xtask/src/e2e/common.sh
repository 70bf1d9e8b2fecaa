# Sourced by the end-to-end scripts.
set -euo pipefail
checkout=$PWD
work=$(mktemp -d)
cd "$work"

finish() {
  local code=$?
  ((code == 0)) || tail -n 15 "$work"/*.log ${more_logs-} | cut -c1-400 || true
  # The shell would announce each job that is killed.
  exec 2>/dev/null
  jobs -p | xargs -r kill -KILL || true
  wait
  rm -rf --one-file-system "$work" || true
  exit $code
}
trap finish EXIT

# expect WHAT COMMAND...: waits until COMMAND succeeds.
expect() {
  local what=$1 deadline=$((SECONDS + ${timeout_seconds:-60}))
  shift
  until "$@" >"$work/last.log" 2>&1; do
    ((SECONDS < deadline)) || { echo "FAILED: $what"; exit 1; }
    sleep "${pause:-0.2}"
  done
  echo "ok at ${SECONDS}s: $what"
}
