"""The colocated example. On a GPU it must learn. On a CPU, where sleep frees nothing, it takes a few turns."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import requests
import torch

from benchmarks.models import ENGINE_ARGS
from examples.demo.tiny_model import save_tiny_model
from tests.support.fleets import running_fleet

ON_GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu] if ON_GPU else []
STEPS, PROMPTS = (65, 16) if ON_GPU else (3, 2)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colocated")
    arguments = ENGINE_ARGS | {"skip_tokenizer_init": False, "max_model_len": 256, "kv_cache_memory_bytes": 1 << 28}
    arguments |= {"gpu_memory_utilization": 0.02, "max_num_seqs": 128}
    spec = {"model": save_tiny_model(folder / "model"), "sleepMode": True, "colocate": {}, "nccl": {}}
    with running_fleet(folder, spec | {"engineArgs": arguments}) as running:
        yield running


def test_the_example_takes_turns_with_an_engine(fleet):
    access = fleet.state_dir / "ray.env"
    assert access.stat().st_mode & 0o777 == 0o600
    example = [sys.executable, "-m", "examples.colocated", fleet.state_dir.parent / "model", f"--steps={STEPS}"]
    example += [f"--prompts={PROMPTS}", "--group-size=32", "--learning-rate=3e-3"]
    log = fleet.state_dir.parent / "trainer.log"
    with log.open("w") as output:
        run = subprocess.run(
            ["bash", "-c", '. "$0" && exec "$@"', access, *example],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"ROLLFLEET_URL": fleet.url, "ROLLFLEET_TOKEN": fleet.token, "PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=output,
            timeout=300,
        )
    assert run.returncode == 0, log.read_text()[-4000:] + fleet.log_tail()
    rewards = [float(word) for word in log.read_text().rpartition("Rewards:")[2].splitlines()[0].split()]
    assert len(rewards) == STEPS
    assert fleet.status().version == STEPS + 1
    if ON_GPU:
        assert fmean(rewards[-10:]) > 2 * fmean(rewards[:20])


INIT = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}


@pytest.mark.skipif(ON_GPU, reason="a receiver with a GPU would wait for the trainer")
@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("start_weight_update", {}, "no NCCL group"),
        ("init_weight_transfer_engine", {"init_info": INIT | {"world_size": 3}}, "one rank"),
        ("init_weight_transfer_engine", {"init_info": INIT | {"colour": 3}}, "colour"),
        ("init_weight_transfer_engine", {"init_info": INIT}, "needs a GPU"),
        ("update_weights", {"update_info": {"names": ["a"]}}, "equally long"),
        ("finish_weight_update", {"weight_version": "7"}, "weight_version"),
    ],
)
def test_a_broadcast_that_cannot_work_is_refused(fleet, path, body, cause):
    reply = requests.post(f"{fleet.url}/{path}", json=body, auth=("", fleet.token), timeout=120)
    assert reply.status_code == 400
    assert cause in reply.text
