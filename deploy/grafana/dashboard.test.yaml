# What the dashboard's panels must show, as a test for promtool. `dashboard_test` in xtask/src/e2e/dashboard.sh
# replaces each `panel: TITLE, NAMESPACE, CLAIM` with that panel's query.
#
# shop/db is on two nodes, and has just become blocked on one. Its ENOSPC is a series that is new. shop/idle has no
# requests. lab/db has the same name, and only a container still has it. The daemon on n3 is down.
tests:
  - interval: 1m
    input_series:
      - series: mountscope_info{instance="n1",job="a"}
        values: 1x20
      - series: mountscope_info{instance="n2",job="a"}
        values: 1x20
      - series: mountscope_info{instance="n3",job="a"}
        values: 1x9 stale
      - series: up{instance="n3",job="a"}
        values: 1x9 0x10
      - series: up{instance="web",job="a"}
        values: 0x20
      - series: mountscope_volume_health{namespace="shop",persistentvolumeclaim="db",instance="n1",health="ok"}
        values: 1x20
      - series: mountscope_volume_health{namespace="shop",persistentvolumeclaim="db",instance="n2",health="ok"}
        values: 1x17 stale
      - series: mountscope_volume_health{namespace="shop",persistentvolumeclaim="db",instance="n2",health="blocked"}
        values: _x18 1x2
      - series: mountscope_volume_health{namespace="shop",persistentvolumeclaim="idle",instance="n1",health="ok"}
        values: 1x20
      - series: mountscope_volume_health{namespace="lab",persistentvolumeclaim="db",instance="n1",health="disconnected"}
        values: 1x20
      - series: mountscope_volume_info{namespace="shop",persistentvolumeclaim="db",instance="n1",persistentvolume="pv",driver="nfs",fstype="nfs4"}
        values: 1x20
      - series: mountscope_volume_info{namespace="shop",persistentvolumeclaim="db",instance="n2",persistentvolume="pv",driver="nfs",fstype="nfs4"}
        values: 1x20
      - series: mountscope_volume_operations_total{namespace="shop",persistentvolumeclaim="db",instance="n1"}
        values: 0+180x20
      - series: mountscope_volume_operation_seconds_total{namespace="shop",persistentvolumeclaim="db",instance="n1"}
        values: 0+45x20
      - series: mountscope_volume_operations_total{namespace="shop",persistentvolumeclaim="db",instance="n2"}
        values: 0+60x20
      - series: mountscope_volume_operation_seconds_total{namespace="shop",persistentvolumeclaim="db",instance="n2"}
        values: 0+75x20
      - series: mountscope_volume_operations_total{namespace="shop",persistentvolumeclaim="idle",instance="n1"}
        values: 7x20
      - series: mountscope_volume_operation_seconds_total{namespace="shop",persistentvolumeclaim="idle",instance="n1"}
        values: 1x20
      - series: mountscope_volume_errors_total{namespace="shop",persistentvolumeclaim="db",instance="n1",error="EIO"}
        values: 0x20
      - series: mountscope_volume_errors_total{namespace="shop",persistentvolumeclaim="db",instance="n1",error="ENOSPC"}
        values: _x19 7 7
      - series: mountscope_volume_errors_total{namespace="shop",persistentvolumeclaim="db",instance="n2",error="EIO"}
        values: 0+1x20
      - series: mountscope_volume_blocked_tasks{namespace="shop",persistentvolumeclaim="db",instance="n1"}
        values: 1x20
      - series: mountscope_volume_blocked_tasks{namespace="shop",persistentvolumeclaim="db",instance="n2"}
        values: 3x20
      - series: mountscope_volume_blocked_tasks{namespace="shop",persistentvolumeclaim="idle",instance="n1"}
        values: 0x20
      - series: mountscope_findings{namespace="shop",persistentvolumeclaim="db",instance="n2",kind="blocked",level="error",pod="a"}
        values: 1x20
      - series: mountscope_findings{namespace="shop",persistentvolumeclaim="db",instance="n2",kind="blocked",level="error",pod="b"}
        values: 1x20
      - series: mountscope_findings{instance="n1",kind="leak",level="warn"}
        values: 1x20
    promql_expr_test:
      - panel: Claims, .*, .*
        eval_time: 20m
        exp_samples:
          - labels: '{}'
            value: 3
      - panel: Unhealthy claims, .*, .*
        eval_time: 20m
        exp_samples:
          - labels: '{}'
            value: 2
      - panel: Unhealthy claims, shop, idle
        eval_time: 20m
        exp_samples:
          - labels: '{}'
            value: 0
      - panel: Blocked tasks, shop, db
        eval_time: 20m
        exp_samples:
          - labels: '{}'
            value: 4
      - panel: Nodes with findings, .*, .*
        eval_time: 20m
        exp_samples:
          - labels: '{}'
            value: 2
      - panel: Nodes with findings, shop, db
        eval_time: 20m
        exp_samples:
          - labels: '{}'
            value: 1
      - panel: Daemons down, .*, .*
        eval_time: 20m
        exp_samples:
          - labels: '{}'
            value: 1
      - panel: Findings by kind, .*, .*
        eval_time: 20m
        exp_samples:
          - labels: '{kind="blocked"}'
            value: 1
          - labels: '{kind="leak"}'
            value: 1
      - panel: Faults of claims, shop, .*
        eval_time: 20m
        exp_samples:
          - labels: '{namespace="shop",persistentvolumeclaim="db",instance="n2",health="blocked"}'
            value: 1
      - panel: Slowest claims, .*, .*
        eval_time: 20m
        exp_samples:
          - labels: '{namespace="shop",persistentvolumeclaim="db"}'
            value: 0.5
      - panel: Latency, shop, .*
        eval_time: 20m
        exp_samples:
          - labels: '{namespace="shop",persistentvolumeclaim="db",instance="n1"}'
            value: 0.25
          - labels: '{namespace="shop",persistentvolumeclaim="db",instance="n2"}'
            value: 1.25
      - panel: Claims with errors, .*, .*
        eval_time: 20m
        exp_samples:
          - labels: '{namespace="shop",persistentvolumeclaim="db"}'
            value: 11
      - panel: Claims with blocked tasks, .*, .*
        eval_time: 20m
        exp_samples:
          - labels: '{namespace="shop",persistentvolumeclaim="db"}'
            value: 4
      - panel: Errors in this time range, shop, db
        eval_time: 20m
        exp_samples:
          - labels: '{namespace="shop",persistentvolumeclaim="db",instance="n1",error="ENOSPC"}'
            value: 7
          - labels: '{namespace="shop",persistentvolumeclaim="db",instance="n2",error="EIO"}'
            value: 15
      - panel: Health and volume, .*, db
        eval_time: 20m
        exp_samples:
          - labels: '{namespace="shop",persistentvolumeclaim="db",instance="n1",health="ok",persistentvolume="pv",driver="nfs",fstype="nfs4"}'
            value: 1
          - labels: '{namespace="shop",persistentvolumeclaim="db",instance="n2",health="blocked",persistentvolume="pv",driver="nfs",fstype="nfs4"}'
            value: 1
          - labels: '{namespace="lab",persistentvolumeclaim="db",instance="n1",health="disconnected"}'
            value: 1
