"""TRL as it ships: its client, and the example against two engines, one of which is killed."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import peft
import pytest
from PIL import Image
from transformers import AutoImageProcessor

from tests.compat.samples import HELLO, PROMPT, TOLERANCE, TOOLS, assert_sampled_from, assert_serves
from tests.support.architectures import build_model
from tests.support.reference import reference_logits

EXAMPLE = Path(__file__).parents[2] / "examples/trl_grpo.py"
# Rewards take off only after several steps at a high rate, and the rate decays.
STEPS = 20


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_trl_s_client_samples_and_scores(fleet, models):
    from trl.generation.vllm_client import VLLMClient

    client = VLLMClient(fleet.url.replace("://", f"://trl:{fleet.token}@"))
    by_ids = client.generate([PROMPT], features=[None], n=2)
    by_chat = client.chat([HELLO], n=2, tools=TOOLS)
    for got in (by_ids, by_chat):
        for ids, logprobs in zip(got["completion_ids"], got["logprobs"], strict=True):
            assert_sampled_from(models.policy, got["prompt_ids"][0], ids, [logprob for (logprob,) in logprobs])
    scored = client.get_sequence_logprobs([PROMPT], [1], top_logprobs=3)
    assert_sampled_from(models.policy, PROMPT[:1], PROMPT[1:], [logprob for (logprob,) in scored["actual_logprobs"][0]])
    likeliest = reference_logits(models.policy, PROMPT[:1], PROMPT[1:]).log_softmax(-1).topk(3).values
    assert [*chain(*scored["logprobs"][0])] == pytest.approx(likeliest.flatten().tolist(), abs=TOLERANCE)


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_trl_s_client_samples_from_image_features(fleet, models):
    from trl.generation.vllm_client import VLLMClient
    from trl.generation.vllm_generation import VLLMGeneration

    client = VLLMClient(fleet.url.replace("://", f"://trl:{fleet.token}@"))
    client.model = "viewer"
    red, blue = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
    images, run = [[red], [blue], [blue, red]], [models.viewer.config.image_token_id] * 4
    prompts = [[5, *run, 6], [5, *run, 6], [*run, 7, 8, *run, 9]]
    place = partial(VLLMGeneration._place_features, SimpleNamespace(model=models.viewer))
    features = list(map(place, client.image_features(images), prompts, strict=True))
    only_text = {"allowed_token_ids": list(range(3, 500)), "ignore_eos": True}
    got = client.generate(prompts, features, max_tokens=8, generation_kwargs=only_text)
    processor = AutoImageProcessor.from_pretrained(models.folder / "viewer")
    for shown, prompt, ids, logprobs in zip(images, prompts, got["completion_ids"], got["logprobs"], strict=True):
        logits = reference_logits(models.viewer, prompt, ids, **processor(shown, return_tensors="pt"))
        expected = logits[:, 3:500].log_softmax(-1)[range(8), [token - 3 for token in ids]]
        assert [*chain(*logprobs)] == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_grpo_with_lora_learns_although_an_engine_is_killed(fleet, http, models, tmp_path):
    output, log = models.folder / "shared/trl", tmp_path / "trl.log"
    start = fleet.wait_ready().version
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
    environment = os.environ | offline | {"ROLLFLEET_URL": fleet.url, "ROLLFLEET_TOKEN": fleet.token}
    command = [sys.executable, EXAMPLE, models.folder / "policy", output, f"--steps={STEPS}", "--learning-rate=0.02"]
    used, killed = set(), None
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as trainer:
        try:
            while trainer.poll() is None:
                status = fleet.status()
                busy = [engine for engine in status.engines if engine.samples]
                used |= {engine.name for engine in busy}
                if busy and not killed and status.version >= start + 4:
                    os.kill((killed := busy[0]).pid, signal.SIGKILL)
                time.sleep(0.02)
        finally:
            trainer.kill()
    assert trainer.returncode == 0, log.read_text()[-4000:]
    assert len(used) == 2 and killed
    assert fleet.status().version == start + STEPS

    steps = json.loads((output / "trainer_state.json").read_text())["log_history"][:STEPS]
    assert max(step["sampling/sampling_logp_difference/mean"] for step in steps) < TOLERANCE
    rewards = [step["reward"] for step in steps]
    assert mean(rewards[-3:]) > 2 * mean(rewards[:3]), rewards
    name = f"trl-policy-v{STEPS}"
    assert_serves(http, peft.PeftModel.from_pretrained(build_model("dense"), output / ".vllm_lora" / name), name)
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": name}).status_code == 200
