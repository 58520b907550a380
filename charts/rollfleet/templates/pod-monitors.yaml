{{- if .Values.prometheus.podMonitor.enabled }}
{{- $labels := merge (include "rollfleet.labels" . | fromYaml) .Values.prometheus.podMonitor.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "rollfleet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rollfleet.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "rollfleet.name" . }}-fleets
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: rollfleet.dev/fleet, operator: Exists}
  podTargetLabels: [rollfleet.dev/fleet, rollfleet.dev/role, rollfleet.dev/pool]
  podMetricsEndpoints:
    - port: metrics
{{- end }}
