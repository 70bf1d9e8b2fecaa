{{- if include "mountscope.enabled" . }}
{{- if not (has (((.Values.updateStrategy).rollingUpdate).maxSurge | default 0 | toString) (list "0" "0%")) }}
{{- fail "updateStrategy.rollingUpdate.maxSurge must be 0, since two daemons cannot share a node's port and socket" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "mountscope.metadata" (list .) | nindent 2 }}
  {{- with .Values.daemonSetAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "mountscope.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "mountscope.labels" (list . .Values.podLabels) | nindent 8 }}
      {{- $annotations := .Values.podAnnotations | default dict }}
      {{- if not (.Values.podMonitor).enabled }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.metrics.port) }}
      {{- $annotations = merge dict $annotations $scrape }}
      {{- end }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      # It enters the host's mount namespace through PID 1, so it needs no volume. A Bidirectional
      # one would leave mounts behind at each restart.
      hostPID: true
      # An NFS mount keeps its mounter's network namespace, which must outlive this pod.
      hostNetwork: true
      {{- if (.Values.csi).enabled }}
      # The server of a volume may be the name of a Service.
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if or (.Values.kubernetes).enabled (.Values.openShift).enabled }}
      serviceAccountName: {{ include "mountscope.name" . }}
      {{- end }}
      automountServiceAccountToken: {{ (.Values.kubernetes).enabled | default false }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- with pick .Values "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "tolerations" }}
      {{- range $key, $value := . }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.extraVolumes }}
      volumes:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: mountscope
          {{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
          image: {{ list $image .Values.image.digest | compact | join "@" | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          args: {{ prepend (.Values.extraArgs | default list) "run" | toJson }}
          env:
            - name: MOUNTSCOPE_MOUNT_NS
              value: {{ .Values.mountNamespace | quote }}
            - name: MOUNTSCOPE_METRICS
              value: ":{{ .Values.metrics.port }}"
            - name: MOUNTSCOPE_NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Without this, `kubectl exec` would look for the program on the host.
            - name: MOUNTSCOPE_ANCHOR
              value: "true"
            {{- if (.Values.kubernetes).enabled }}
            - name: MOUNTSCOPE_KUBERNETES
              value: "true"
            {{- end }}
            {{- with (.Values.executor).allowUnder }}
            - name: MOUNTSCOPE_ALLOW_UNDER
              value: {{ join ":" . | quote }}
            {{- end }}
            {{- with .Values.autoFix }}
            - name: MOUNTSCOPE_AUTO_FIX
              value: {{ join "," . | quote }}
            {{- end }}
            {{- if (.Values.csi).enabled }}
            - name: MOUNTSCOPE_CSI_DRIVER
              value: {{ required "csi.driverName is needed" .Values.csi.driverName | quote }}
            {{- with .Values.csi.kubeletRoot }}
            - name: MOUNTSCOPE_KUBELET_ROOT
              value: {{ quote . }}
            {{- end }}
            {{- end }}
            {{- with .Values.podLogs }}
            - name: MOUNTSCOPE_POD_LOGS
              value: {{ quote . }}
            {{- end }}
            {{- if (.Values.otlp).endpoint }}
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            - name: MOUNTSCOPE_OTLP
              value: {{ (.Values.otlp).endpoint | quote }}
            - name: OTEL_EXPORTER_OTLP_LOGS_PROTOCOL
              value: {{ (.Values.otlp).protocol | default "http/protobuf" | quote }}
            {{- with (.Values.otlp).headersSecret }}
            - name: OTEL_EXPORTER_OTLP_LOGS_HEADERS
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: headers
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.extraEnvFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with .Values.extraVolumeMounts }}
          volumeMounts:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- merge (dict "privileged" true) (.Values.securityContext | default dict) | toYaml | nindent 12 }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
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
  {{- with .Values.updateStrategy }}
  updateStrategy:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $key, $value := pick .Values "minReadySeconds" "revisionHistoryLimit" }}
  {{ $key }}: {{ int $value }}
  {{- end }}
{{- end }}
