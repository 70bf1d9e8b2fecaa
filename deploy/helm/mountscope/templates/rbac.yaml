{{- if and (include "mountscope.enabled" .) (or (.Values.kubernetes).enabled (.Values.openShift).enabled) }}
{{- $role := printf "%s-%s" .Release.Namespace (include "mountscope.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "mountscope.metadata" (list .) | nindent 2 }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "mountscope.labels" (list .) | nindent 4 }}
rules:
  {{- if (.Values.kubernetes).enabled }}
  # It asks only for its own node's pods, but RBAC cannot say that.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # kubelet's paths have only the name of a volume, or a digest of its handle.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  {{- end }}
  {{- if (.Values.openShift).enabled }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "mountscope.labels" (list .) | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "mountscope.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
