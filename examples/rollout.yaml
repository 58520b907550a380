# Four engines of two GPUs each. Only `model` is required; docs/manifest.md lists every field.
apiVersion: rollfleet.dev/v1alpha1
kind: RolloutCluster
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B
  replicas: 4
  tensorParallelSize: 2
  engineArgs:
    max_model_len: 8192
  weightStore:
    size: 200Gi
