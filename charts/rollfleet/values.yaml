# The defaults are the names that `make images` gives. Push those images to your registry and set it here.
image:
  repository: localhost/rollfleet-operator
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# What a new fleet runs when its manifest names no image. Existing fleets keep theirs.
runtimeImage:
  repository: localhost/rollfleet-runtime
  # Empty: appVersion-gpu and appVersion-cpu.
  gpuTag: ""
  cpuTag: ""

# Empty: serve every namespace, under a ClusterRole. Otherwise serve only these, under a Role in each.
watchNamespaces: []

# Replicas beyond the first stand by for the Lease.
replicas: 1

crds:
  # Installs and upgrades the CRD. Uninstalling keeps it, and so every fleet.
  install: true

rbac:
  # Lets the built-in view, edit and admin roles use RolloutClusters. Cluster-wide installations only.
  aggregate: true

kuberay:
  # Refuses to install where KubeRay is missing.
  required: true

prometheus:
  # Pods in this namespace may scrape the fleets' pods.
  namespace: monitoring
  podMonitor:
    # Needs the Prometheus operator's CRDs.
    enabled: false
    labels: {}
  rules:
    # Alerts, as a PrometheusRule. They read what podMonitor scrapes.
    enabled: false
    labels: {}

grafana:
  dashboard:
    # A ConfigMap, with the labels by which Grafana's sidecar finds it.
    enabled: false
    labels: {grafana_dashboard: "1"}

resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
