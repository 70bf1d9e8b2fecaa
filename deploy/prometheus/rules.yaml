groups:
  - name: mountscope
    rules:
      - alert: MountscopeServerUnresponsive
        expr: mountscope_alerts_open{kind=~"unresponsive|nfs_unresponsive|fuse_unresponsive|smb_unresponsive"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A filesystem's server does not answer, and whatever touches its mounts hangs.
          description: Run `mountscope status` on {{ $labels.instance }}.
      - alert: MountscopeVolumeUnhealthy
        expr: mountscope_volume_health{health!~"ok|unknown|slow"} > 0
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
          summary: A FUSE server has exited, and the host or a container still has its mount.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeStaleHandle
        expr: mountscope_alerts_open{kind="stale"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A server no longer has a mounted directory, so every access fails.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeFilesystemFull
        expr: mountscope_alerts_open{kind="full"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A filesystem, or the quota of a volume, has no room left, so writes fail.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeFilesystemErrors
        expr: mountscope_alerts_open{kind="io_errors"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Programs get I/O errors from a filesystem, or it has recorded damage.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeProcessesBlocked
        expr: mountscope_alerts_open{kind="blocked"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Processes hang on a filesystem whose server or device seems well.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeVolumeSlow
        expr: mountscope_alerts_open{kind="slow"} > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: A filesystem completes its requests, but they have become slow.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeAccessDenied
        expr: mountscope_alerts_open{kind="denied"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A server refuses this node, so every access to its mounts fails.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeVolumeDegraded
        expr: mountscope_alerts_open{kind="degraded"} > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: A volume has lost a path or a mirror, or its thin pool is nearly full.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeMountFailing
        expr: mountscope_alerts_open{kind="mount_failing"} > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: A mount keeps failing, so its pod cannot start.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeVolumeUnbacked
        expr: mountscope_alerts_open{kind="unbacked"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A pod's volume is a bare directory, so its data goes to the node's own disk.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeMountReplaced
        expr: mountscope_alerts_open{kind="replaced"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A container still has an old mount, although the host has mounted something else there.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeSourceDeleted
        expr: mountscope_alerts_open{kind="source_deleted"} > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: The source of a bind or a layer of an overlay has been deleted.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeOrphanedMounts
        expr: mountscope_alerts_open{kind="orphaned"} > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: A pod has ended or gone, and still has mounts.
          description: Run `mountscope doctor` on {{ $labels.instance }}.
      - alert: MountscopeMountLeak
        expr: mountscope_alerts_open{kind="mount_leak"} > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A program keeps making mounts on new paths, and leaves them behind.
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
      # A target is ours if it has lately given our metrics, or if its labels say so. One that has vanished counts
      # for an hour, unless kube-state-metrics shows that its node has gone too. ALERTS keeps the alert going after
      # that hour for a target that is still there.
      - alert: MountscopeDown
        expr: |-
          group by (job, instance) (
            label_replace(max_over_time(mountscope_info[1h]), "host", "$1", "instance", `\[?(.+?)\]?(?::\d+)?`)
              unless on (host) (
                (
                  label_replace(max_over_time(kube_node_info[2h]), "host", "$1", "node", "(.+)")
                  or label_replace(max_over_time(kube_node_info[2h]), "host", "$1", "internal_ip", "(.+)")
                )
                and on () kube_node_info
                unless on (node) kube_node_info
              )
            or (up == 0 and on (job, instance) ALERTS{alertname="MountscopeDown"})
            or up{job=~".*mountscope.*"} == 0
            or up{container="mountscope"} == 0
            or up{app_kubernetes_io_name=~".*mountscope.*"} == 0
            or up{instance=~".+:9470"} == 0
          )
          unless on (instance) mountscope_info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The daemon is down or cannot be scraped, so no other rule can fire for its node.
          description: Look at its pod, or run `systemctl status mountscope`, on {{ $labels.instance }}.
