# With false, the chart makes nothing. A chart that includes this one can also name it as its `condition`.
enabled: true

image:
  # Where you pushed the image that `cargo xtask dist` builds.
  repository: localhost/mountscope
  # The chart's appVersion, if this is empty.
  tag: ""
  # Such as sha256:..., to pin the image.
  digest: ""
  # Kubernetes' own default, if this is empty.
  pullPolicy: ""
imagePullSecrets: []

kubernetes:
  # Watch each node's pods, name their claims, and report alerts as Events. Without this, the pod has no
  # token and the chart grants it nothing.
  enabled: true

executor:
  # The directories of the host under which it may mount and unmount. With none, it only observes.
  allowUnder: []

# The actions of `mountscope fix` that the daemon carries out unasked: rebind, unmount, or both. See docs/guides/fix.md.
autoFix: []

csi:
  # Mount kubelet's NFS volumes, in place of the node half of csi-driver-nfs. See docs/guides/csi.md.
  enabled: false
  # The `csi.driver` of the PersistentVolumes.
  driverName: nfs.csi.k8s.io
  # kubelet's --root-dir.
  kubeletRoot: /var/lib/kubelet
  # Turn this off if csi-driver-nfs's chart stays for its controller, since that has made the CSIDriver.
  createDriverObject: true
  # These two are settings of the CSIDriver. Inline volumes let any pod mount from any server.
  fsGroupPolicy: File
  inlineVolumes: false

otlp:
  # Also send events to this collector. Names resolve as on the node. $(NODE_IP) is the node's address.
  endpoint: ""
  # grpc, http/protobuf or http/json.
  protocol: http/protobuf
  # A Secret whose key `headers` holds a list such as `authorization=Bearer%20abc`.
  headersSecret: ""

metrics:
  # The port on each node for /metrics and /healthz.
  port: 9470

# These two need the Prometheus Operator. Their labels are for its selectors.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# These cover the daemon. Its workers, and the servers that mount helpers start, run in the node's cgroup
# /mountscope-workers, so that they do not depend on the pod.
resources:
  requests:
    cpu: 10m
    memory: 64Mi
  limits:
    memory: 512Mi

# It is wanted most on a node that is sick or full.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
# GKE admits pods of a system priority class outside kube-system only if a quota names that class.
resourceQuota:
  enabled: true
nodeSelector:
  kubernetes.io/os: linux
affinity: {}

# As in a DaemonSet. One node is updated at a time, unless you set rollingUpdate.maxUnavailable, such as to 10%.
updateStrategy: {}
minReadySeconds: 0
revisionHistoryLimit: 10

# Labels for every object and pod, and for the pods alone. Neither becomes part of a selector.
commonLabels: {}
podLabels: {}
podAnnotations: {}
daemonSetAnnotations: {}
serviceAccount:
  annotations: {}

# Additions such as seLinuxOptions. The container is always privileged.
podSecurityContext: {}
securityContext: {}

openShift:
  # Let the pod use the SecurityContextConstraints `privileged`.
  enabled: false

# The mount namespace that kubelet mounts in, as a path that the pod can see.
mountNamespace: /proc/1/ns/mnt
# kubelet's podLogsDir, if that is not /var/log/pods.
podLogs: ""

# More arguments for `mountscope run`, and more variables in the form of a container's `env` and `envFrom`.
extraArgs: []
extraEnv: []
extraEnvFrom: []
# Volumes for a kubeconfig or for OTLP's certificates. Every other path that the daemon is given is the host's.
extraVolumes: []
extraVolumeMounts: []
