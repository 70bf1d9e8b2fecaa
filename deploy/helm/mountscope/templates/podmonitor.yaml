{{- if (.Values.podMonitor).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "mountscope.metadata" . | nindent 2 }}
    {{- with omit (.Values.podMonitor.labels | default dict) "app.kubernetes.io/name" }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "mountscope.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ (.Values.podMonitor).interval | default "30s" }}
      # Otherwise the daemon's own namespace would replace the label `namespace` of each claim.
      honorLabels: true
      # The rules and the dashboard take `instance` for the node.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
{{- end }}
