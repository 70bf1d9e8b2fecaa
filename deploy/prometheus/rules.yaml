groups:
  - name: mountscope
    rules:
      - alert: MountscopeServerUnresponsive
        expr: mountscope_alerts_open{kind=~"nfs_unresponsive|fuse_unresponsive|smb_unresponsive"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: An NFS, SMB or FUSE server does not answer, and whatever touches its mounts hangs.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeVolumeUnhealthy
        expr: mountscope_volume_health{health!~"ok|unknown"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The claim {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} is {{ $labels.health }}.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeNoApiServer
        expr: mountscope_feature_on{feature=~"kubernetes.*"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The API server is out of reach or refuses the daemon, so Events or claims are missing.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeFilesystemFailed
        expr: mountscope_alerts_open{kind="filesystem_failed"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A filesystem has shut down, lost its device, or gone read-only after an error.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeFilesystemStalled
        expr: mountscope_alerts_open{kind="filesystem_stalled"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A filesystem is frozen or its device finishes nothing, and something waits for it.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeFuseDisconnected
        expr: mountscope_alerts_open{kind="fuse_disconnected"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A FUSE server has exited, and its mount is still there.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeMountLeak
        expr: mountscope_alerts_open{kind="mount_leak"} > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A program keeps making mounts on new paths, and unmounts none.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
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
      - alert: MountscopeWritesUnflushed
        expr: >-
          mountscope_alerts_open{kind="writes_unflushed"} > 0
          or increase(mountscope_alerts_total{kind="writes_unflushed"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: An NFS server has not taken a volume's writes. Do not restart the node.
          description: The claim's Events, and the log on {{ $labels.instance }}, name the server.
      - alert: MountscopeOperationStuck
        expr: mountscope_operations_unfinished{state="stuck"} > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: A worker of the executor cannot be killed, and keeps its target locked.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeLosingEvents
        expr: increase(mountscope_lost_events_total{where!~"subscriber|repeats|container"}[10m]) > 0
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
