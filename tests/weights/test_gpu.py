"""What only a GPU shows."""

import pytest
import torch

from benchmarks.models import ENGINE_ARGS
from tests.support.architectures import build_model, perturb, save_checkpoint
from tests.support.fleets import running_fleet
from tests.weights.checks import assert_matches, greedy, spec_for

pytestmark = pytest.mark.gpu

SMALL = ENGINE_ARGS | {"kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.02, "max_num_seqs": 8}


def test_a_quantised_engine_reloads_and_matches_a_fresh_start(tmp_path):
    model = perturb(build_model("dense", dtype=torch.bfloat16), seed=1)
    model.save_pretrained(tmp_path / "trained")
    arguments = SMALL | {"quantization": "fp8"}
    old, new = (spec_for(folder, arguments, device="gpu") for folder in (tmp_path / "model", tmp_path / "trained"))
    save_checkpoint("dense", tmp_path / "model")
    with running_fleet(tmp_path / "a", old, wait=False) as updated, running_fleet(tmp_path / "b", new) as fresh:
        assert updated.wait_ready().engines[0].update_path == "reload"
        with updated.client() as client, fresh.client() as reference:
            before = greedy(client)
            client.publish(model.cuda())
            assert before != greedy(client) == greedy(reference)


def test_updates_larger_than_the_staging_budget_match(tmp_path):
    """vLLM sizes the cache here, which it cannot do while another process frees memory on the GPU."""
    model = build_model("tied").cuda()
    arguments = {name: value for name, value in SMALL.items() if name != "kv_cache_memory_bytes"}
    spec = spec_for(
        save_checkpoint("tied", tmp_path / "model"), arguments | {"gpu_memory_utilization": 0.1}, device="gpu"
    )
    with running_fleet(tmp_path, spec) as fleet, fleet.client() as client:
        assert fleet.status().engines[0].update_path == "patch"
        for seed, (fraction, snapshot) in enumerate([(1, "auto"), (0.01, "auto"), (0.2, "host"), (0.2, "device")]):
            assert_matches(client, model, client.publish(perturb(model, seed, fraction), snapshot=snapshot))


def test_published_experts_match(tmp_path):
    model = build_model("moe").cuda()
    spec = spec_for(save_checkpoint("moe", tmp_path / "model"), SMALL, device="gpu")
    with running_fleet(tmp_path, spec) as fleet, fleet.client() as client:
        assert_matches(client, model, client.publish(perturb(model, seed=1)))
        model.model.layers[0].mlp.experts.down_proj.data[1] *= -30
        assert_matches(client, model, client.publish(model))


def test_the_snapshot_moves_to_the_host_when_the_gpu_lacks_room(bare, monkeypatch):
    model, publish = build_model("dense", dtype=torch.bfloat16).cuda(), bare.trainer()
    before = torch.cuda.memory_allocated()
    publish(model)
    assert torch.cuda.memory_allocated() - before > 500_000
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 20, 80 << 30))
    publish(perturb(model, fraction=0.01))
    assert torch.cuda.memory_allocated() - before < 100_000
    publish(perturb(model, seed=1, fraction=0.01))
    assert bare.service.history.versions[3].size < 30_000
    assert bare.engines[0].holds(model.cpu().state_dict())
