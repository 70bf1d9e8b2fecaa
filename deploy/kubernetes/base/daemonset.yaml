# `cargo xtask manifests` makes this file from deploy/helm/mountscope/templates/daemonset.yaml.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mountscope
  namespace: "mountscope"
  labels:
    app.kubernetes.io/name: mountscope
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mountscope
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mountscope
      annotations:
        prometheus.io/port: "9470"
        prometheus.io/scrape: "true"
    spec:
      # It enters the host's mount namespace through PID 1, so it needs no volume. A Bidirectional
      # one would leave mounts behind at each restart.
      hostPID: true
      # An NFS mount keeps its mounter's network namespace, which must outlive this pod.
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      containers:
        - name: mountscope
          image: "mountscope:0.1.0"
          args: ["run"]
          env:
            - name: MOUNTSCOPE_MOUNT_NS
              value: "/proc/1/ns/mnt"
            - name: MOUNTSCOPE_METRICS
              value: ":9470"
            - name: MOUNTSCOPE_NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Without this, `kubectl exec` would look for the program on the host.
            - name: MOUNTSCOPE_ANCHOR
              value: "true"
          securityContext:
            privileged: true
          ports:
            - name: metrics
              containerPort: 9470
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 10m
              memory: 64Mi
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              path: /healthz
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              host: 127.0.0.1
              path: /healthz
              port: metrics
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
  minReadySeconds: 0
  revisionHistoryLimit: 10
