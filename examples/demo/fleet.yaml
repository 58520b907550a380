# The fleet that `make demo` runs on this machine. The demo replaces `model` with MODEL, or with a tiny one it makes.
apiVersion: rollfleet.dev/v1alpha1
kind: RolloutCluster
metadata:
  name: demo
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 2
  device: cpu
  engineArgs:
    max_model_len: 256
