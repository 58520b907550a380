"""What the tests of real fleets share."""

from copy import deepcopy

import pytest
from peft import LoraConfig, get_peft_model

from rollfleet import SampleError
from tests.support.architectures import build_model, perturb
from tests.support.reference import worst_error

# Longer than two cache blocks, so that asking again would hit a cache that was wrongly kept.
PROMPTS = [list(range(10, 310)), [400, 7, 9], [5] * 20]
# A perturbed model is about 0.5 away.
TOLERANCE = 0.08


def spec_for(model, engine_args=None, **spec):
    arguments = {"skip_tokenizer_init": True, "max_model_len": 2048, **(engine_args or {})}
    return {"model": str(model), "device": "cpu", "engineArgs": arguments, **spec}


def adapted(seed, base=None, **options):
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options})
    return perturb(get_peft_model(base or build_model("dense"), config), seed, scale=0.05).eval()


def greedy(client):
    """One at a time, so that batching cannot change the rounding."""
    samples = [
        client.generate([prompt], max_tokens=16, temperature=0, ignore_eos=True).samples[0] for prompt in PROMPTS
    ]
    return [(sample.token_ids, sample.logprobs) for sample in samples]


def assert_matches(client, model, version):
    groups = client.generate(PROMPTS, n=2, max_tokens=8, ignore_eos=True)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for sample in group.samples:
            assert set(sample.versions) == {version}, sample.versions
            assert (error := worst_error({version: model}, prompt, sample)) < TOLERANCE, error


def assert_survives_divergence(client, model):
    """Weights that are finite but overflow fill the KV cache with NaN, which must not outlast them."""
    diverged = deepcopy(model)
    for name, parameter in diverged.named_parameters():
        if ".0." in name:
            parameter.data.fill_(1e38)
    client.publish(diverged)
    with pytest.raises(SampleError, match="logprob of"):
        client.generate([[token] * 300 for token in range(3, 11)], max_tokens=1)
    assert_matches(client, model, client.publish(model))
