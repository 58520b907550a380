"""Sampling masks from a real engine. vLLM makes them with Triton, so its CPU build has none."""

import httpx
import pytest

from benchmarks.models import ENGINE_ARGS
from tests.compat.samples import PROMPT, TOLERANCE, refusal
from tests.support.architectures import build_model
from tests.support.fleets import running_fleet
from tests.support.models import tiny_checkpoint
from tests.support.reference import reference_logits

pytestmark = pytest.mark.gpu


def test_each_logprob_is_normalised_over_its_mask_across_chunks(tmp_path):
    arguments = ENGINE_ARGS | {"return_sampling_mask": True, "max_model_len": 64, "max_num_seqs": 4}
    arguments |= {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 26}
    spec = {"model": tiny_checkpoint(tmp_path / "model"), "engineArgs": arguments, "rollout": {"tokensPerChunk": 3}}
    sampling = {"n": 2, "max_tokens": 7, "ignore_eos": True, "logprobs": 0, "top_k": 5}
    with (
        running_fleet(tmp_path, spec) as fleet,
        httpx.Client(base_url=fleet.url, auth=("user", fleet.token), timeout=200) as http,
    ):
        config = http.get("/server_info", params={"config_format": "json"}).json()["vllm_config"]
        reply, unbounded = (
            http.post("/inference/v1/generate", json={"token_ids": PROMPT, "sampling_params": params})
            for params in (sampling, sampling | {"top_k": 0})
        )
    assert config["model_config"]["return_sampling_mask"]
    assert "top_k" in refusal(unbounded)
    first, second = reply.json()["choices"]
    for choice in (first, second):
        logits = reference_logits(build_model("dense"), PROMPT, choice["token_ids"])
        for row, token, mask in zip(logits, choice["logprobs"]["content"], choice["sampling_mask"], strict=True):
            assert token["token_id"] in mask and 5 <= len(mask) < 10
            expected = row[token["token_id"]] - row[mask].logsumexp(0)
            assert token["logprob"] == pytest.approx(expected.item(), abs=TOLERANCE)
