# The fleet for examples/colocated.py.
apiVersion: rollfleet.dev/v1alpha1
kind: RolloutCluster
metadata:
  name: colocated
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  sleepMode: true
  colocate: {}
  engineArgs:
    max_model_len: 256
    # The trainer's weights and optimizer stay on the GPU while the engine samples.
    gpu_memory_utilization: 0.5
