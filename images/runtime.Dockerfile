# The head, the engines and the gateway. CUDA comes in PyTorch's wheels, so both devices share one base and one Python,
# as the nodes of a Ray cluster must.
ARG BASE=docker.io/library/python:3.14-slim-bookworm
ARG DEVICE=gpu

FROM ${BASE} AS system
# Triton and torch.compile build small C programs when an engine starts.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ libnuma1 && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --quiet uv && /opt/uv/bin/uv venv --python python3 /opt/rollfleet
ENV PATH=/opt/rollfleet/bin:$PATH PYTHONUNBUFFERED=1 \
    UV_PYTHON=/opt/rollfleet UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /opt/source
COPY pyproject.toml ./
COPY requirements requirements

FROM system AS cpu
RUN /opt/uv/bin/uv pip install --requirements pyproject.toml --extra cpu \
    --constraints requirements/dev.txt --overrides requirements/cpu-overrides.txt

FROM system AS gpu
ARG VLLM_VERSION=0.36.0
RUN /opt/uv/bin/uv pip install --requirements pyproject.toml --extra gpu \
    "vllm==${VLLM_VERSION}" "$(grep '^ray==' requirements/dev.txt)"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
COPY . .
RUN /opt/uv/bin/uv pip install --no-deps . && useradd --create-home --uid 1000 rollfleet
# Without this file a Ray head asks cloud metadata addresses.
RUN echo '{}' > /home/rollfleet/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
USER 1000:1000
WORKDIR /home/rollfleet
CMD ["rollfleet", "--help"]
