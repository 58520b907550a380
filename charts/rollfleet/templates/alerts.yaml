{{- if .Values.prometheus.rules.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "rollfleet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "rollfleet.labels" . | fromYaml) .Values.prometheus.rules.labels | toYaml | nindent 4 }}
spec:
  groups:
    {{- range $_, $file := .Files.Glob "files/alerts/*.yaml" }}
    {{- toYaml (toString $file | fromYaml).groups | nindent 4 }}
    {{- end }}
{{- end }}
