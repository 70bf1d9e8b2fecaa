{{- if and (include "mountscope.enabled" .) (.Values.podMonitor).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "mountscope.metadata" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mountscope.selector" . | nindent 6 }}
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
