# Sourced after common.sh: gives the queries of the Grafana dashboard as Grafana would send them.

# dashboard_queries NAMESPACE CLAIM [TITLE]: prints the query of each panel, or of the one with that title, one a line.
# NAMESPACE and CLAIM are regular expressions, so '.*' chooses all. All nodes are chosen.
dashboard_queries() {
  jq -er --arg namespace "$1" --arg claim "$2" --arg title "${3-}" '
    {namespace: $namespace, claim: $claim, node: ".*", __rate_interval: "4m", __range: "15m"} as $variables
    | .. | objects | select(has("targets") and ($title == "" or .title == $title)) | .targets[].expr
    | gsub("\\$(?<name>[a-z_]+)"; $variables[.name] // error("the dashboard has no variable \(.name)"))
  ' "$checkout/deploy/grafana/dashboard.json"
}

# dashboard_test: prints dashboard.test.yaml for promtool, with a query in place of each panel that it names.
dashboard_test() {
  local line query pattern='^( *- )panel: (.+), (.+), (.+)$'
  while IFS= read -r line; do
    if [[ $line =~ $pattern ]]; then
      query=$(dashboard_queries "${BASH_REMATCH[3]}" "${BASH_REMATCH[4]}" "${BASH_REMATCH[2]}") || return
      line="${BASH_REMATCH[1]}expr: '$query'"
    fi
    printf '%s\n' "$line"
  done <"$checkout/deploy/grafana/dashboard.test.yaml"
}
