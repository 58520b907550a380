"""What vLLM reports of a sample only on a GPU."""

import pytest
import torch

from benchmarks.models import ENGINE_ARGS
from tests.support.architectures import build_model, perturb, save_checkpoint
from tests.support.fleets import running_fleet

pytestmark = pytest.mark.gpu

SPARSE = {"num_experts": 8, "num_experts_per_tok": 2}
# Longer than a cache block, so that a group's second sample finds it cached.
PROMPT = list(range(10, 160))


@torch.no_grad()
def agreement(model, sample):
    """The share of tokens and layers that have the trainer's own experts. Rounding decides near ties."""
    ids = torch.tensor([PROMPT + sample.token_ids[:-1]])
    logits = torch.stack(model(ids, output_router_logits=True).router_logits, dim=1)
    expected = logits.topk(SPARSE["num_experts_per_tok"]).indices.sort().values
    assert sample.routed_experts.shape == expected.shape
    return (torch.tensor(sample.routed_experts.astype(int)).sort().values == expected).all(-1).float().mean().item()


def test_routed_experts_are_those_of_the_version_that_sampled(tmp_path):
    model = build_model("moe", **SPARSE)
    arguments = ENGINE_ARGS | {"enable_return_routed_experts": True, "max_model_len": 256, "max_num_seqs": 4}
    arguments |= {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 26}
    spec = {"model": save_checkpoint("moe", tmp_path / "model", **SPARSE), "engineArgs": arguments}
    with running_fleet(tmp_path, spec) as fleet, fleet.client() as client:
        for seed in (1, 2):
            (group,) = client.generate([PROMPT], n=2, max_tokens=4, ignore_eos=True, routed_experts=True)
            assert min(agreement(model, sample) for sample in group.samples) > 0.9
            client.publish(perturb(model, seed))
            assert agreement(model, group.samples[0]) < 0.7, "the next version must route differently"
