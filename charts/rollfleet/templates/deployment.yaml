{{- if and .Values.kuberay.required (not (.Capabilities.APIVersions.Has "ray.io/v1")) }}
{{- fail "KubeRay is missing. Install KubeRay 1.7 or later from its own Helm chart, or set kuberay.required=false." }}
{{- end }}
{{- $runtime := .Values.runtimeImage }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "rollfleet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rollfleet.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "rollfleet.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rollfleet.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ include "rollfleet.name" . }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      tolerations:
        {{- /* The operator clears a lost node's pods, so it must not wait there for five minutes itself. */}}
        {{- range list "unreachable" "not-ready" }}
        - {key: node.kubernetes.io/{{ . }}, operator: Exists, effect: NoExecute, tolerationSeconds: 5}
        {{- end }}
        {{- range .Values.tolerations }}
        - {{ toJson . }}
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "rollfleet.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, rollfleet_operator]
          args:
            - --host=$(POD_IP)
            - --lease={{ include "rollfleet.name" . }}
            - --lease-namespace={{ .Release.Namespace }}
            - --prometheus-namespace={{ .Values.prometheus.namespace }}
            - --gpu-image={{ $runtime.repository }}:{{ $runtime.gpuTag | default (print .Chart.AppVersion "-gpu") }}
            - --cpu-image={{ $runtime.repository }}:{{ $runtime.cpuTag | default (print .Chart.AppVersion "-cpu") }}
            {{- if .Values.prometheus.podMonitor.enabled }}
            - {{ print "--pod-monitor-labels=" (toJson .Values.prometheus.podMonitor.labels) | quote }}
            {{- end }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
