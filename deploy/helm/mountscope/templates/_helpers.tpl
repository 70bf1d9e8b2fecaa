{{/* The name of each object of a release. */}}
{{- define "mountscope.name" -}}
{{- $name := ternary .Release.Name (printf "%s-mountscope" .Release.Name) (contains "mountscope" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* A DaemonSet's selector cannot be changed, so nothing may be added here. */}}
{{- define "mountscope.selector" -}}
app.kubernetes.io/name: {{ include "mountscope.name" . }}
{{- end -}}

{{/* An object's labels. It takes a list of the chart's context and that object's own labels, if it has any. */}}
{{- define "mountscope.labels" -}}
{{- $chart := first . -}}
{{- $labels := include "mountscope.selector" $chart | fromYaml -}}
{{- range append (rest .) $chart.Values.commonLabels -}}
{{- $labels = merge $labels (. | default dict) -}}
{{- end -}}
{{- toYaml $labels -}}
{{- end -}}

{{/* It takes the same list. */}}
{{- define "mountscope.metadata" -}}
name: {{ include "mountscope.name" (first .) }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "mountscope.labels" . | nindent 2 }}
{{- end -}}

{{/* This is empty if the chart is turned off. */}}
{{- define "mountscope.enabled" -}}
{{- if ne (toString .Values.enabled) "false" }}true{{ end -}}
{{- end -}}
