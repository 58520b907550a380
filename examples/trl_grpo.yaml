# The fleet for trl_grpo.py.
apiVersion: rollfleet.dev/v1alpha1
kind: RolloutCluster
metadata:
  name: trl
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 2
  engineArgs:
    max_model_len: 256
  lora:
    maxRank: 8
  # TRL saves each step's adapter under its output folder, and sends the path.
  sharedPaths: [/tmp/trl-grpo]
