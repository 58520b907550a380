"""One fleet for all the tests that need vLLM: two policy engines that take adapters, and a pool that sees images."""

import json
from types import SimpleNamespace

import httpx
import openai
import pytest

from tests.compat.samples import ENGINE_ARGS, TEMPLATE
from tests.nccl.without_gpu import fleet_environment
from tests.support.architectures import build_model
from tests.support.fleets import running_fleet
from tests.support.models import tiny_checkpoint, vision_checkpoint


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compat")
    (folder / "shared").mkdir()
    tiny_checkpoint(folder / "policy")
    (folder / "policy/chat_template.jinja").write_text(TEMPLATE)
    # Defaults that would show in every logprob if they were applied.
    defaults = {"do_sample": True, "temperature": 0.1, "top_k": 2, "eos_token_id": 2}
    (folder / "policy/generation_config.json").write_text(json.dumps(defaults))
    return SimpleNamespace(folder=folder, policy=build_model("dense"), viewer=vision_checkpoint(folder / "viewer"))


@pytest.fixture(scope="package")
def started(models):
    spec = {
        "model": models.folder / "policy",
        "replicas": 2,
        "engineArgs": ENGINE_ARGS | {"served_model_name": "m"},
        "lora": {"maxRank": 8},
        "nccl": {},
        "sharedPaths": [models.folder / "shared"],
        "auxiliary": [{"name": "viewer", "model": models.folder / "viewer"}],
    }
    # As on a GPU host, where torch warns each process that is given no GPU.
    environment = fleet_environment(models.folder) | {"CUDA_HOME": str(models.folder)}
    with running_fleet(models.folder / "fleet", spec, env=environment) as running, running.client() as client:
        yield SimpleNamespace(fleet=running, client=client, unchanged_at=0)


@pytest.fixture
def fleet(started):
    """It holds the manifest's weights, under any version. An engine may be on its way back."""
    if started.fleet.status().version != started.unchanged_at:
        started.unchanged_at = started.client.rollback(0)
    return started.fleet


@pytest.fixture
def client(started, fleet):
    return started.client


@pytest.fixture
def api(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.token, max_retries=0, timeout=200) as official:
        yield official


@pytest.fixture
def http(fleet):
    with httpx.Client(base_url=fleet.url, auth=("user", fleet.token), timeout=200) as plain:
        yield plain
        plain.post("/resume")
