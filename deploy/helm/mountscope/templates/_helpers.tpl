{{/* The name of each object of a release. */}}
{{- define "mountscope.name" -}}
{{- $name := ternary .Release.Name (printf "%s-mountscope" .Release.Name) (contains "mountscope" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* A DaemonSet's selector cannot be changed, so nothing may be added here. */}}
{{- define "mountscope.labels" -}}
app.kubernetes.io/name: {{ include "mountscope.name" . }}
{{- end -}}

{{- define "mountscope.metadata" -}}
name: {{ include "mountscope.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "mountscope.labels" . | nindent 2 }}
{{- end -}}
