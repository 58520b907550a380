{{- define "rollfleet.fleetRules" -}}
- apiGroups: [rollfleet.dev]
  resources: [rolloutclusters]
  verbs: [get, list, watch]
- apiGroups: [rollfleet.dev]
  resources: [rolloutclusters/status]
  verbs: [update]
- apiGroups: [ray.io]
  resources: [rayclusters]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get, list, watch, create, patch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [configmaps, services]
  verbs: [get, list, watch, create, patch]
# The operator deletes no volume. Changing one's owner (weightStore.whenDeleted) counts as deleting it.
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, create]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
# Only Events say why a StatefulSet's pod was refused, or why a volume cannot be mounted.
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
{{- if .Values.prometheus.podMonitor.enabled }}
- apiGroups: [monitoring.coreos.com]
  resources: [podmonitors]
  verbs: [get, create, patch]
{{- end }}
{{- end }}

{{- define "rollfleet.leaseRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "rollfleet.name" . }}]
  verbs: [get, patch]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rollfleet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rollfleet.labels" . | nindent 4 }}
{{- $lease := dict "root" . "kind" "Role" "rules" "rollfleet.leaseRules" "name" (include "rollfleet.name" .) }}
{{ include "rollfleet.grant" (set $lease "namespace" .Release.Namespace) }}
{{- $fleets := dict "root" . "rules" "rollfleet.fleetRules" "name" (include "rollfleet.globalName" .) }}
{{- range .Values.watchNamespaces }}
{{ include "rollfleet.grant" (merge (dict "kind" "Role" "namespace" .) $fleets) }}
{{- else }}
{{ include "rollfleet.grant" (set $fleets "kind" "ClusterRole") }}
{{- end }}
