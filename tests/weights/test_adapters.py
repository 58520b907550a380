"""LoRA adapters as versions, on a real engine of two ranks."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
from transformers import AutoModelForCausalLM

from rollfleet import WeightsError
from rollfleet.transport import Transport
from rollfleet.weights import api
from tests.support.architectures import build_model, perturb, save_checkpoint
from tests.support.fleets import running_fleet
from tests.support.reference import reference_logprobs
from tests.weights.checks import PROMPTS, TOLERANCE, adapted, assert_matches, spec_for


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    spec = spec_for(save_checkpoint("dense", folder / "model"), lora={"maxRank": 4}, tensorParallelSize=2)
    with running_fleet(folder, spec) as running:
        yield running


def test_adapters_and_whole_weights_take_turns(fleet, tmp_path):
    trained = perturb(build_model("dense"), seed=5)
    with fleet.client() as client:
        assert_matches(client, build_model("dense"), 0)
        first, second = adapted(1), adapted(2, r=2, target_modules=["v_proj", "down_proj"])
        assert_matches(client, first, client.publish(first))
        second.save_pretrained(tmp_path / "adapter")
        assert_matches(client, second, client.publish(tmp_path / "adapter"))
        assert_matches(client, trained, client.publish(trained))
        on_trained = adapted(3, trained)
        assert_matches(client, on_trained, client.publish(on_trained))
        transport = Transport(fleet.url, fleet.token)
        transport.run(api.export(transport, 4, tmp_path / "out"))
        transport.close()
        assert_matches(client, AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float32"), 4)
        assert_matches(client, first, client.rollback(1))


def renamed(folder, old, new):
    adapted(1, target_modules=["o_proj"]).save_pretrained(folder)
    file = folder / "adapter_model.safetensors"
    tensors = {name.replace(old, new): tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(tensors, file)
    return folder


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: adapted(1, r=8), "rank 8, but the manifest's lora.maxRank is 4"),
        (lambda folder: renamed(folder, "layers.1", "layers.7"), "layers.7.self_attn.o_proj matches no module"),
        (lambda folder: renamed(folder, "o_proj", "out"), "self_attn.out"),
        (lambda folder: renamed(folder, "o_proj", "k_proj"), r"but its weight is \[64, 128\]"),
        (lambda _: adapted(1, use_dora=True), "(?i)dora|not a LoRA factor"),
    ],
)
def test_a_bad_adapter_is_refused(fleet, tmp_path, make, message):
    before = fleet.status()
    with fleet.client() as client, pytest.raises(WeightsError, match=message):
        client.publish(make(tmp_path))
    after = fleet.status()
    assert (after.version, after.engines[0].pid) == (before.version, before.engines[0].pid)


def test_a_long_sample_outlives_fifty_adapters_and_a_new_engine_replays_the_last(fleet):
    models = [adapted(1), adapted(2)]
    with fleet.client() as client, ThreadPoolExecutor() as threads:
        client.publish(build_model("dense"))
        start = client.publish(models[0])
        sampling = threads.submit(client.generate, PROMPTS[1:2], max_tokens=600, ignore_eos=True)
        for step in range(1, 51):
            client.publish(models[step % 2])
        (sample,) = sampling.result().samples
        expected = [reference_logprobs(model, PROMPTS[1], sample.token_ids) for model in models]
        errors = [sample.logprobs[at] - expected[(v - start) % 2][at] for at, v in enumerate(sample.versions)]
        assert (len(errors), len(set(sample.versions)) > 10) == (600, True)
        assert max(map(abs, errors)) < TOLERANCE
        os.kill(fleet.status().engines[0].pid, signal.SIGKILL)
        assert_matches(client, models[0], start + 50)
