"""What the tests of real fleets share."""

from tests.support.reference import worst_error

# Longer than two cache blocks, so that asking again would hit a cache that was wrongly kept.
PROMPTS = [list(range(10, 310)), [400, 7, 9], [5] * 20]
# A perturbed model is about 0.5 away.
TOLERANCE = 0.08


def spec_for(model, engine_args=None, **spec):
    arguments = {"skip_tokenizer_init": True, "max_model_len": 2048, **(engine_args or {})}
    return {"model": str(model), "device": "cpu", "engineArgs": arguments, **spec}


def assert_matches(client, model, version):
    groups = client.generate(PROMPTS, n=2, max_tokens=8, ignore_eos=True)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for sample in group.samples:
            assert set(sample.versions) == {version}, sample.versions
            assert (error := worst_error({version: model}, prompt, sample)) < TOLERANCE, error
