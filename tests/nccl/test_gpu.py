"""Stock trainers sending whole weights over NCCL to a fleet on the same GPU."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.models import ENGINE_ARGS
from rollfleet_runtime.engine.broadcasts import require_nccl
from tests.nccl.trainers import TRAINERS
from tests.support.fleets import running_fleet
from tests.support.models import tiny_checkpoint

pytestmark = pytest.mark.gpu

ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN", "HF_HUB_OFFLINE": "1"}
# For each version. The first also waits for imports in the trainer, the receiver and the translator.
STALL_S = 120


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("nccl") / "model")


@pytest.fixture(scope="module")
def fleet(model):
    require_nccl()
    arguments = ENGINE_ARGS | {"skip_tokenizer_init": False, "max_model_len": 512, "max_num_seqs": 16}
    arguments |= {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 28}
    with running_fleet(model.parent, {"model": model, "nccl": {}, "engineArgs": arguments}, env=ENVIRONMENT) as running:
        yield running


def watch(fleet, trainer):
    """Why the trainer will not end, or None once it has."""
    logged, version = len(fleet.log.read_bytes()), None
    while trainer.poll() is None:
        if version != (version := fleet.status().version):
            deadline = time.monotonic() + STALL_S
        if b"its group is closed" in fleet.log.read_bytes()[logged:]:
            return "The receiver failed."
        if time.monotonic() > deadline:
            return f"No version came in {STALL_S} s."
        time.sleep(0.5)
    return None


def print_stacks(fleet, trainer):
    started = psutil.Process(fleet.process.pid).children(recursive=True)
    for process in [trainer, *(each for each in started if each.name().startswith("ray::Receiver"))]:
        process.send_signal(signal.SIGUSR1)
    time.sleep(2)


@pytest.mark.parametrize("name", TRAINERS)
def test_the_engine_matches_a_stock_trainer(fleet, model, name):
    url = fleet.url.replace("://", f"://trainer:{fleet.token}@")
    command = [sys.executable, "-m", "tests.nccl.trainers", name, url, model]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | ENVIRONMENT) as trainer:
        try:
            if stall := watch(fleet, trainer):
                print_stacks(fleet, trainer)
        finally:
            trainer.kill()
    assert trainer.returncode == 0, f"{stall or 'The trainer failed.'} The fleet's log:\n{fleet.log_tail()}"
