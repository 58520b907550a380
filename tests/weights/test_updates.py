"""Updates on real engines while they sample."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollfleet import UnavailableError
from tests.support.architectures import build_model, perturb, save_checkpoint
from tests.support.fleets import running_fleet
from tests.support.reference import worst_error
from tests.weights.checks import PROMPTS, TOLERANCE, assert_matches, spec_for


def test_a_cached_prompt_follows_each_version(fleet):
    a, b = (perturb(build_model("dense"), seed) for seed in (1, 2))
    with fleet.client() as client:
        versions = []
        for model in (a, a, b, a):
            versions.append(client.publish(model))
            assert_matches(client, model, versions[-1])
        assert_matches(client, b, client.rollback(versions[2]))


def test_a_sample_that_waited_through_an_update_shares_no_cache_with_the_old_version(tmp_path):
    """Dummy weights and one running sample at a time, so that the rest of a group waits inside vLLM."""
    models = {version: perturb(build_model("dense"), seed=version) for version in (1, 2)}
    folder = save_checkpoint("dense", tmp_path / "model")
    (folder / "model.safetensors").unlink()
    spec = spec_for(folder, {"load_format": "dummy", "max_num_seqs": 1}, rollout={"onWeightUpdate": "keep"})
    with running_fleet(tmp_path, spec) as fleet, fleet.client() as client, ThreadPoolExecutor() as threads:
        with fleet.client(timeout=1) as impatient, pytest.raises(UnavailableError, match="dummy weights"):
            impatient.generate(PROMPTS, max_tokens=1)
        assert_matches(client, models[1], client.publish(models[1]))
        sampling = threads.submit(client.generate, PROMPTS[:1], n=4, max_tokens=500, ignore_eos=True)
        fleet.wait_until(lambda status: status.engines[0].samples)
        client.publish(models[2])
        waited = [sample for sample in sampling.result().samples if sample.versions[0] == 2]
    assert waited
    assert max(worst_error(models, PROMPTS[0], sample) for sample in waited) < TOLERANCE
