{{- if .Values.crds.install }}
{{- /* A template, because Helm never upgrades what is in crds/. */}}
{{- $crd := .Files.Get "files/rolloutclusters.yaml" | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{ toYaml $crd }}
{{- end }}
