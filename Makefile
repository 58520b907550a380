PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
COMPILE := $(BIN)/uv pip compile --quiet --upgrade --no-header --no-annotate --python-version $(PYTHON_VERSION) --python-platform x86_64-manylinux_2_35 pyproject.toml
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
REGISTRY ?= localhost
BUILD ?= docker build

.PHONY: generate images image-operator image-cpu image-gpu e2e env lock lint test demo chaos bench

env: .venv/installed

.venv/created: .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet "$$(grep '^uv==' requirements/dev.txt)"
	touch $@

.venv/installed: requirements/dev.txt pyproject.toml .venv/created
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --compile-bytecode --requirements $<
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@

lock:
	$(COMPILE) --extra cpu --extra operator --group dev --overrides requirements/cpu-overrides.txt -o requirements/dev.txt

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: env
	$(BIN)/pytest

demo: env
	$(BIN)/python -m examples.demo $(if $(MODEL),--model "$(MODEL)") $(if $(STEPS),--steps "$(STEPS)")

chaos: env
	$(BIN)/python -m benchmarks.chaos

bench: env .venv/router/bin/vllm-router
	$(BIN)/python -m benchmarks $(ONLY)

# A peer in the benchmarks. Its dependencies stay out of ours.
.venv/router/bin/vllm-router: | .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/router
	$(BIN)/uv pip install --quiet --python .venv/router/bin/python vllm-router==0.2.0

generate: env
	$(BIN)/python -m rollfleet_operator.definition

images: image-operator image-cpu image-gpu

image-operator:
	$(BUILD) -f images/operator.Dockerfile -t $(REGISTRY)/rollfleet-operator:$(VERSION) .

image-cpu image-gpu: image-%:
	$(BUILD) -f images/runtime.Dockerfile --build-arg DEVICE=$* -t $(REGISTRY)/rollfleet-runtime:$(VERSION)-$* .

e2e: env image-operator image-cpu
	tests/e2e/kind.sh
