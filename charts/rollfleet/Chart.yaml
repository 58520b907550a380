apiVersion: v2
name: rollfleet
description: The Rollfleet operator, which runs fleets of vLLM engines for RL rollouts on KubeRay.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
