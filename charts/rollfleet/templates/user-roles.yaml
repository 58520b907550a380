{{- if and .Values.rbac.aggregate (not .Values.watchNamespaces) }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "rollfleet.globalName" $ }}.{{ $role }}
  labels:
    {{- include "rollfleet.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [rollfleet.dev]
    resources: [rolloutclusters, rolloutclusters/scale]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
