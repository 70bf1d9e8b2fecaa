{{- if and (include "mountscope.enabled" .) (.Values.resourceQuota).enabled (hasPrefix "system-" (.Values.priorityClassName | default "")) }}
# GKE admits pods of a system priority class outside kube-system only if a quota names that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "mountscope.metadata" (list .) | nindent 2 }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ .Values.priorityClassName | quote }}]
{{- end }}
