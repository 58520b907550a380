"""Every layout of weights, on real engines, with no architecture named in the source."""

import pytest
import torch

from rollfleet import WeightsError
from tests.support.architectures import build_model, perturb, save_checkpoint
from tests.support.fleets import running_fleet
from tests.weights.checks import assert_matches, assert_survives_divergence, spec_for


@pytest.mark.parametrize(
    ("architecture", "shape", "path"),
    [
        ("biased", {"tensorParallelSize": 2}, "patch"),
        ("tied", {"pipelineParallelSize": 2}, "patch"),
        ("transposing", {"tensorParallelSize": 2}, "patch"),
        ("moe", {"tensorParallelSize": 2}, "reload"),
        # Its derived weights are views on some processors and copies on others.
        ("mla", {}, None),
    ],
)
def test_published_weights_match(tmp_path, architecture, shape, path):
    model = build_model(architecture)
    spec = spec_for(save_checkpoint(architecture, tmp_path / "model"), **shape)
    with running_fleet(tmp_path, spec) as fleet, fleet.client() as client:
        assert fleet.status().engines[0].update_path in ([path] if path else ["patch", "reload"])
        assert_matches(client, model, 0)
        assert client.publish(model) == 1
        assert not list(fleet.state_dir.glob("weights/uploads/*/0-*")), "the engine's digests are the trainer's"
        assert_matches(client, model, client.publish(perturb(model, seed=1, fraction=0.1, scale=0.1)))
        assert_matches(client, model, client.publish(perturb(model, seed=2)))
        if architecture == "moe":
            with torch.no_grad():
                model.model.layers[0].mlp.experts.down_proj[1] *= -30
            assert_matches(client, model, client.publish(model))
        if architecture == "tied":
            tensors = perturb(model, seed=3).state_dict()
            assert_matches(client, model, client.publish(tensors))
            with pytest.raises(WeightsError, match=r"lm_head\.weight is tied"):
                client.publish(tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1})
        assert_survives_divergence(client, model)
        assert [engine.failures for engine in fleet.status().engines] == [0]


def test_spawned_ranks_survive_divergence(tmp_path):
    """Unlike forked ones, they inherit nothing from the core."""
    spec = spec_for(save_checkpoint("dense", tmp_path / "model"), {"num_gpu_blocks_override": 24}, tensorParallelSize=2)
    spawning = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with running_fleet(tmp_path, spec, env=spawning) as fleet, fleet.client() as client:
        assert_survives_divergence(client, build_model("dense"))


def test_sliding_windows_survive_divergence(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 256, "max_window_layers": 0}
    spec = spec_for(save_checkpoint("dense", tmp_path / "model", **windows), {"num_gpu_blocks_override": 24})
    with running_fleet(tmp_path, spec) as fleet, fleet.client() as client:
        assert_survives_divergence(client, build_model("dense", **windows))
