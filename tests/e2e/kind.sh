#!/usr/bin/env bash
# `make e2e`: runs tests/e2e on a kind cluster made for the purpose, and removes it. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."

cluster=rollfleet-e2e
version=$(.venv/bin/python -c 'import importlib.metadata as m; print(m.version("rollfleet"))')
work=$(mktemp -d)
PATH=$(.venv/bin/python -m tests.operator.programs):$PATH
export KUBECONFIG=$work/kubeconfig HELM_CONFIG_HOME=$work/helm
trap 'kind delete cluster --name "$cluster"; rm -r "$work"' EXIT

if command -v nvkind >/dev/null; then
  nvkind cluster create --name "$cluster" --config-template tests/e2e/nvkind.yaml
  helm install gpus nvidia-device-plugin --repo https://nvidia.github.io/k8s-device-plugin \
    --namespace nvidia --create-namespace --set affinity=null --wait
else
  kind create cluster --name "$cluster" --config tests/e2e/kind.yaml --wait 5m
  # The scheduler counts these as GPUs. Engines in the tests run on CPUs.
  for node in $(kubectl get nodes --selector '!node-role.kubernetes.io/control-plane' --output name); do
    kubectl patch "$node" --subresource status --patch '{"status": {"capacity": {"nvidia.com/gpu": "3"}}}'
  done
fi
kind load docker-image --name "$cluster" "localhost/rollfleet-operator:$version" "localhost/rollfleet-runtime:$version-cpu"

# These stay on the node that the tests never stop.
helm install kuberay-operator kuberay-operator --repo https://ray-project.github.io/kuberay-helm --version 1.7.0 \
  --namespace kuberay --create-namespace --set "nodeSelector.kubernetes\.io/hostname=$cluster-worker" --wait
helm install metrics-server metrics-server --repo https://kubernetes-sigs.github.io/metrics-server \
  --namespace kube-system --set 'args={--kubelet-insecure-tls}' --set "nodeSelector.kubernetes\.io/hostname=$cluster-worker" --wait

E2E_STOP_NODE="docker pause" E2E_START_NODE="docker unpause" .venv/bin/pytest tests/e2e "$@"
