groups:
  - name: mountscope
    rules:
      - alert: MountscopeServerUnresponsive
        expr: mountscope_alerts_open{kind=~"nfs_unresponsive|fuse_unresponsive"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: An NFS or FUSE server does not answer, and whatever touches its mounts hangs.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeCallStuck
        expr: mountscope_alerts_open{kind="call_stuck"} > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A mount or an unmount has not returned.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeCallerMisbehaves
        expr: mountscope_alerts_open{kind=~"retry_storm|mount_pileup"} > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: A program retries a failing mount without backoff, or piles up mounts.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeExitStatusLost
        expr: increase(mountscope_alerts_total{kind="child_stolen"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: A program lost the exit status of mount or umount, and takes a success for a failure.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeOperationStuck
        expr: mountscope_operations_unfinished{state="stuck"} > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: A worker of the executor cannot be killed, and keeps its target locked.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeLosingEvents
        expr: increase(mountscope_lost_events_total{where!="subscriber"}[10m]) > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: Events are being dropped.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeNotTracing
        expr: mountscope_feature_on{feature="calls"} == 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: The probes are off, so calls are not traced and most alerts cannot fire.
          description: Run `mountscope status` on {{ $labels.instance }}.
