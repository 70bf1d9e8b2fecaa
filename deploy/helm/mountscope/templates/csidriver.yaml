{{- if and (include "mountscope.enabled" .) (.Values.csi).enabled (.Values.csi).createDriverObject }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ quote .Values.csi.driverName }}
  labels:
    {{- include "mountscope.labels" (list .) | nindent 4 }}
spec:
  attachRequired: false
  podInfoOnMount: true
  fsGroupPolicy: {{ .Values.csi.fsGroupPolicy | default "File" }}
  volumeLifecycleModes:
    - Persistent
    {{- if .Values.csi.inlineVolumes }}
    - Ephemeral
    {{- end }}
{{- end }}
