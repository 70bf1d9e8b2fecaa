# promtool test rules rules.test.yaml
rule_files:
  - rules.yaml
tests:
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="nfs_unresponsive"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeServerUnresponsive
        eval_time: 2m
      - alertname: MountscopeServerUnresponsive
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: nfs_unresponsive}
            exp_annotations:
              summary: A filesystem's server does not answer, and whatever touches its mounts hangs.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="call_stuck"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeCallStuck
        eval_time: 2m
      - alertname: MountscopeCallStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: call_stuck}
            exp_annotations:
              summary: A mount or an unmount has not returned.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="retry_storm"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeCallerMisbehaves
        eval_time: 2m
      - alertname: MountscopeCallerMisbehaves
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: retry_storm}
            exp_annotations:
              summary: A program retries a failing mount without backoff, or piles up mounts.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_total{instance="n1",kind="child_stolen"}
        values: 0 0 0 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeExitStatusLost
        eval_time: 2m
      - alertname: MountscopeExitStatusLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: child_stolen}
            exp_annotations:
              summary: A program lost the exit status of mount or umount, and takes a success for a failure.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_total{instance="n1",kind="writes_unflushed"}
        values: 0 0 0 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeWritesUnflushed
        eval_time: 2m
      - alertname: MountscopeWritesUnflushed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: writes_unflushed}
            exp_annotations:
              summary: An NFS server has not taken a volume's writes. Do not restart the node.
              description: The claim's Events, and the log on n1, name the server.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="writes_unflushed"}
        values: 1x40 0x5
    alert_rule_test:
      - alertname: MountscopeWritesUnflushed
        eval_time: 39m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: writes_unflushed}
            exp_annotations:
              summary: An NFS server has not taken a volume's writes. Do not restart the node.
              description: The claim's Events, and the log on n1, name the server.
      - alertname: MountscopeWritesUnflushed
        eval_time: 44m
  - interval: 1m
    input_series:
      - series: mountscope_operations_unfinished{instance="n1",state="stuck"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeOperationStuck
        eval_time: 2m
      - alertname: MountscopeOperationStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, state: stuck}
            exp_annotations:
              summary: A worker of the executor cannot be killed, and keeps its target locked.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_lost_events_total{instance="n1",where="otlp"}
        values: 0 0 5 9 12 20 31
    alert_rule_test:
      - alertname: MountscopeLosingEvents
        eval_time: 2m
      - alertname: MountscopeLosingEvents
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, where: otlp}
            exp_annotations:
              summary: Events are being dropped.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_feature_on{instance="n1",feature="calls"}
        values: 1 1 0 0 0 0 0
    alert_rule_test:
      - alertname: MountscopeNotTracing
        eval_time: 2m
      - alertname: MountscopeNotTracing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, feature: calls}
            exp_annotations:
              summary: The probes are off, so calls are not traced and most alerts cannot fire.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="filesystem_failed"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeFilesystemFailed
        eval_time: 2m
      - alertname: MountscopeFilesystemFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: filesystem_failed}
            exp_annotations:
              summary: A filesystem has shut down, lost its device, or gone read-only after an error.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="filesystem_stalled"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeFilesystemStalled
        eval_time: 2m
      - alertname: MountscopeFilesystemStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: filesystem_stalled}
            exp_annotations:
              summary: A filesystem is frozen or its device finishes nothing, and something waits for it.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="fuse_disconnected"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeFuseDisconnected
        eval_time: 2m
      - alertname: MountscopeFuseDisconnected
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: fuse_disconnected}
            exp_annotations:
              summary: A FUSE server has exited, and the host or a container still has its mount.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="mount_leak"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeMountLeak
        eval_time: 2m
      - alertname: MountscopeMountLeak
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: mount_leak}
            exp_annotations:
              summary: A program keeps making mounts on new paths, and leaves them behind.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="smb_unresponsive"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeServerUnresponsive
        eval_time: 2m
      - alertname: MountscopeServerUnresponsive
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: smb_unresponsive}
            exp_annotations:
              summary: A filesystem's server does not answer, and whatever touches its mounts hangs.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_volume_health{instance="n1",namespace="shop",persistentvolumeclaim="db",health="stale"}
        values: _ _ 1 1 1 1 1
      - series: mountscope_volume_health{instance="n1",namespace="shop",persistentvolumeclaim="web",health="ok"}
        values: 1 1 1 1 1 1 1
      - series: mountscope_volume_health{instance="n1",namespace="shop",persistentvolumeclaim="s3",health="unknown"}
        values: 1 1 1 1 1 1 1
      - series: mountscope_volume_health{instance="n1",namespace="shop",persistentvolumeclaim="logs",health="slow"}
        values: 1 1 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeVolumeUnhealthy
        eval_time: 2m
      - alertname: MountscopeVolumeUnhealthy
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, namespace: shop, persistentvolumeclaim: db, health: stale}
            exp_annotations:
              summary: The claim shop/db is stale.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_feature_on{instance="n1",feature="kubernetes_events"}
        values: 1 1 0x12
    alert_rule_test:
      - alertname: MountscopeNoApiServer
        eval_time: 6m
      - alertname: MountscopeNoApiServer
        eval_time: 13m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, feature: kubernetes_events}
            exp_annotations:
              summary: The API server is out of reach or refuses the daemon, so Events or claims are missing.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="stale"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeStaleHandle
        eval_time: 2m
      - alertname: MountscopeStaleHandle
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: stale}
            exp_annotations:
              summary: A server no longer has a mounted directory, so every access fails.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="full"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeFilesystemFull
        eval_time: 2m
      - alertname: MountscopeFilesystemFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: full}
            exp_annotations:
              summary: A filesystem, or the quota of a volume, has no room left, so writes fail.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="io_errors"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeFilesystemErrors
        eval_time: 2m
      - alertname: MountscopeFilesystemErrors
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: io_errors}
            exp_annotations:
              summary: Programs get I/O errors from a filesystem, or it has recorded damage.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="blocked"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeProcessesBlocked
        eval_time: 2m
      - alertname: MountscopeProcessesBlocked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: blocked}
            exp_annotations:
              summary: Processes hang on a filesystem whose server or device seems well.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="slow"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeVolumeSlow
        eval_time: 2m
      - alertname: MountscopeVolumeSlow
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: slow}
            exp_annotations:
              summary: A filesystem completes its requests, but they have become slow.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="unbacked"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeVolumeUnbacked
        eval_time: 2m
      - alertname: MountscopeVolumeUnbacked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: unbacked}
            exp_annotations:
              summary: A pod's volume is a bare directory, so its data goes to the node's own disk.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="replaced"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeMountReplaced
        eval_time: 2m
      - alertname: MountscopeMountReplaced
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: replaced}
            exp_annotations:
              summary: A container still has an old mount, although the host has mounted something else there.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="source_deleted"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeSourceDeleted
        eval_time: 2m
      - alertname: MountscopeSourceDeleted
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: source_deleted}
            exp_annotations:
              summary: The source of a bind or a layer of an overlay has been deleted.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="orphaned"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeOrphanedMounts
        eval_time: 2m
      - alertname: MountscopeOrphanedMounts
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: orphaned}
            exp_annotations:
              summary: A pod has ended or gone, and still has mounts.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="unresponsive"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeServerUnresponsive
        eval_time: 2m
      - alertname: MountscopeServerUnresponsive
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: unresponsive}
            exp_annotations:
              summary: A filesystem's server does not answer, and whatever touches its mounts hangs.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="fuse_unresponsive"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeServerUnresponsive
        eval_time: 2m
      - alertname: MountscopeServerUnresponsive
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: fuse_unresponsive}
            exp_annotations:
              summary: A filesystem's server does not answer, and whatever touches its mounts hangs.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="mount_pileup"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeCallerMisbehaves
        eval_time: 2m
      - alertname: MountscopeCallerMisbehaves
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: mount_pileup}
            exp_annotations:
              summary: A program retries a failing mount without backoff, or piles up mounts.
              description: Run `mountscope status` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="denied"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeAccessDenied
        eval_time: 2m
      - alertname: MountscopeAccessDenied
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical, kind: denied}
            exp_annotations:
              summary: A server refuses this node, so every access to its mounts fails.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="degraded"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeVolumeDegraded
        eval_time: 2m
      - alertname: MountscopeVolumeDegraded
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: degraded}
            exp_annotations:
              summary: A volume has lost a path or a mirror, or its thin pool is nearly full.
              description: Run `mountscope doctor` on n1.
  - interval: 1m
    input_series:
      - series: mountscope_alerts_open{instance="n1",kind="mount_failing"}
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: MountscopeMountFailing
        eval_time: 2m
      - alertname: MountscopeMountFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: mount_failing}
            exp_annotations:
              summary: A mount keeps failing, so its pod cannot start.
              description: Run `mountscope doctor` on n1.
  # A daemon stays down for hours, and comes back. Its job also has a target that is not ours.
  - interval: 1m
    input_series:
      - series: up{instance="n1",job="pods"}
        values: 1x4 0x180 1x9
      - series: mountscope_info{instance="n1",job="pods",version="1"}
        values: 1x4 stale _x180 1x9
      - series: up{instance="n2",job="pods"}
        values: 1x200
      - series: mountscope_info{instance="n2",job="pods",version="1"}
        values: 1x200
      - series: up{instance="web",job="pods"}
        values: 0x200
    alert_rule_test:
      - alertname: MountscopeDown
        eval_time: 8m
      - alertname: MountscopeDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: "n1", job: pods, severity: warning}
            exp_annotations:
              summary: The daemon is down or cannot be scraped, so no other rule can fire for its node.
              description: Look at its pod, or run `systemctl status mountscope`, on n1.
      - alertname: MountscopeDown
        eval_time: 3h
        exp_alerts:
          - exp_labels: {instance: "n1", job: pods, severity: warning}
            exp_annotations:
              summary: The daemon is down or cannot be scraped, so no other rule can fire for its node.
              description: Look at its pod, or run `systemctl status mountscope`, on n1.
      - alertname: MountscopeDown
        eval_time: 188m
  # A daemon is upgraded, which takes two minutes, and another moves to a new job.
  - interval: 1m
    input_series:
      - series: up{instance="n1",job="pods"}
        values: 1x4 0 0 1x20
      - series: mountscope_info{instance="n1",job="pods",version="1"}
        values: 1x4 stale
      - series: mountscope_info{instance="n1",job="pods",version="2"}
        values: _x7 1x20
      - series: mountscope_info{instance="n2",job="pods",version="1"}
        values: 1x4 stale
      - series: mountscope_info{instance="n2",job="new",version="1"}
        values: _x5 1x20
    alert_rule_test:
      - alertname: MountscopeDown
        eval_time: 6m
      - alertname: MountscopeDown
        eval_time: 20m
  # The only target vanishes.
  - interval: 1m
    input_series:
      - series: up{instance="n1",job="pods"}
        values: 1x4 stale
      - series: mountscope_info{instance="n1",job="pods",version="1"}
        values: 1x4 stale
    alert_rule_test:
      - alertname: MountscopeDown
        eval_time: 8m
      - alertname: MountscopeDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: "n1", job: pods, severity: warning}
            exp_annotations:
              summary: The daemon is down or cannot be scraped, so no other rule can fire for its node.
              description: Look at its pod, or run `systemctl status mountscope`, on n1.
      - alertname: MountscopeDown
        eval_time: 70m
  # Three targets vanish, and kube-state-metrics shows that the nodes of two were removed.
  - interval: 1m
    input_series:
      - series: mountscope_info{instance="[fd00::3]:9470",job="pods",version="1"}
        values: 1x4 stale
      - series: kube_node_info{instance="state",node="n3",internal_ip="fd00::3"}
        values: 1x5 stale
      - series: mountscope_info{instance="n1",job="pods",version="1"}
        values: 1x4 stale
      - series: mountscope_info{instance="n2",job="pods",version="1"}
        values: 1x4 stale
      - series: kube_node_info{instance="state",node="n1"}
        values: 1x30 stale
      - series: kube_node_info{instance="state",node="n2"}
        values: 1x5 stale
    alert_rule_test:
      - alertname: MountscopeDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: "n1", job: pods, severity: warning}
            exp_annotations:
              summary: The daemon is down or cannot be scraped, so no other rule can fire for its node.
              description: Look at its pod, or run `systemctl status mountscope`, on n1.
  # A daemon that has never answered is known by its target's labels.
  - interval: 1m
    input_series:
      - series: up{instance="n1",job="storage/mountscope"}
        values: 0x10
      - series: up{instance="n2",job="a",container="mountscope"}
        values: 0x10
      - series: up{instance="n3",job="b",app_kubernetes_io_name="my-mountscope"}
        values: 0x10
      - series: up{instance="n4:9470",job="c"}
        values: 0x10
      - series: up{instance="n4:9100",job="c"}
        values: 0x10
    alert_rule_test:
      - alertname: MountscopeDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: "n1", job: storage/mountscope, severity: warning}
            exp_annotations:
              summary: The daemon is down or cannot be scraped, so no other rule can fire for its node.
              description: Look at its pod, or run `systemctl status mountscope`, on n1.
          - exp_labels: {instance: "n2", job: a, severity: warning}
            exp_annotations:
              summary: The daemon is down or cannot be scraped, so no other rule can fire for its node.
              description: Look at its pod, or run `systemctl status mountscope`, on n2.
          - exp_labels: {instance: "n3", job: b, severity: warning}
            exp_annotations:
              summary: The daemon is down or cannot be scraped, so no other rule can fire for its node.
              description: Look at its pod, or run `systemctl status mountscope`, on n3.
          - exp_labels: {instance: "n4:9470", job: c, severity: warning}
            exp_annotations:
              summary: The daemon is down or cannot be scraped, so no other rule can fire for its node.
              description: Look at its pod, or run `systemctl status mountscope`, on n4:9470.
