{{- if .Values.grafana.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rollfleet.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "rollfleet.labels" . | fromYaml) .Values.grafana.dashboard.labels | toYaml | nindent 4 }}
data:
  rollfleet.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
