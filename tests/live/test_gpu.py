"""What an engine does only on a GPU."""

import gzip
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.models import ENGINE_ARGS
from tests.support.architectures import build_model, perturb, save_checkpoint
from tests.support.fleets import running_fleet
from tests.weights.checks import assert_matches, assert_survives_divergence, spec_for

pytestmark = pytest.mark.gpu

SPARSE = {"num_experts": 8, "num_experts_per_tok": 2}
# Longer than a cache block, so that a group's second sample finds it cached.
PROMPT = list(range(10, 160))
SHARED_GPU = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 26, "max_num_seqs": 8}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    arguments = ENGINE_ARGS | SHARED_GPU | {"enable_return_routed_experts": True, "max_model_len": 256}
    spec = {"model": save_checkpoint("moe", folder / "model", **SPARSE), "engineArgs": arguments}
    with running_fleet(folder, spec) as running:
        yield running


@torch.no_grad()
def agreement(model, sample):
    """The share of tokens and layers that have the trainer's own experts. Rounding decides near ties."""
    ids = torch.tensor([PROMPT + sample.token_ids[:-1]])
    logits = torch.stack(model(ids, output_router_logits=True).router_logits, dim=1)
    expected = logits.topk(SPARSE["num_experts_per_tok"]).indices.sort().values
    assert sample.routed_experts.shape == expected.shape
    return (torch.tensor(sample.routed_experts.astype(int)).sort().values == expected).all(-1).float().mean().item()


def test_routed_experts_are_those_of_the_version_that_sampled(experts):
    model = build_model("moe", **SPARSE)
    with experts.client() as client:
        for seed in (1, 2):
            (group,) = client.generate([PROMPT], n=2, max_tokens=4, ignore_eos=True, routed_experts=True)
            assert min(agreement(model, sample) for sample in group.samples) > 0.9
            client.publish(perturb(model, seed))
            assert agreement(model, group.samples[0]) < 0.7, "the next version must route differently"


def test_a_profile_has_the_gpus_kernels(experts, tmp_path):
    with experts.client() as client, ThreadPoolExecutor() as threads:
        profiling = threads.submit(experts.command, "profile", "policy-0", "--steps=3", "--output", tmp_path)
        while not profiling.done():
            client.generate([PROMPT], max_tokens=20, ignore_eos=True)
    assert profiling.result().returncode == 0, profiling.result().stderr
    trace = json.loads(gzip.decompress((tmp_path / "policy-0-rank0.pt.trace.json.gz").read_bytes()))
    assert any(event.get("cat") == "kernel" for event in trace["traceEvents"])


def test_a_compiled_engine_and_its_replacement_serve_what_is_published(tmp_path):
    """With vLLM's own choice of attention, torch.compile and CUDA graphs, which the other tests save time on."""
    model = build_model("dense").cuda()
    spec = spec_for(save_checkpoint("dense", tmp_path / "model"), SHARED_GPU, device="gpu")
    with running_fleet(tmp_path, spec, standby=True) as fleet, fleet.client() as client:
        for seed, fraction in enumerate([1, 0.2]):
            assert_matches(client, model, version := client.publish(perturb(model, seed, fraction)))
        engine = fleet.status().engines[0]
        assert engine.update_path == "patch"
        os.kill(engine.pid, signal.SIGKILL)
        assert_matches(client, model, version)
        assert_survives_divergence(client, model)
