{{- define "rollfleet.name" -}}
{{ printf "%s-operator" (.Release.Name | trunc 54 | trimSuffix "-") }}
{{- end }}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "rollfleet.globalName" -}}
{{ include "rollfleet.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "rollfleet.selector" -}}
app.kubernetes.io/name: rollfleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rollfleet.labels" -}}
{{ include "rollfleet.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A Role or ClusterRole, bound to the operator's account. Takes root, kind, name, rules and maybe namespace. */}}
{{- define "rollfleet.grant" -}}
{{- $metadata := dict "name" .name "labels" (include "rollfleet.labels" .root | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- include .rules .root | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ .name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "rollfleet.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}
