"""Sleep and wake on real engines. On a CPU no memory is freed, but an engine takes every other step."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.models import ENGINE_ARGS, random_checkpoint, random_model
from rollfleet import InvalidRequestError, UnavailableError, WeightsError
from tests.support.architectures import build_model, perturb, save_checkpoint
from tests.support.fleets import running_fleet
from tests.support.reference import worst_error
from tests.weights.checks import PROMPTS, TOLERANCE, adapted, assert_matches, greedy, spec_for


@pytest.fixture(scope="module")
def sleeper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sleep")
    model = save_checkpoint("dense", folder / "model")
    spec = spec_for(model, {"async_scheduling": True}, sleepMode=True, lora={"maxRank": 4})
    with running_fleet(folder, spec) as running:
        yield running


def assert_waits(fleet):
    with fleet.client(timeout=1) as impatient, pytest.raises(UnavailableError, match="asleep"):
        impatient.generate(PROMPTS, max_tokens=1)


def test_a_level_2_wake_restores_the_version_before_any_sample(sleeper):
    model = perturb(build_model("dense"), seed=1)
    with sleeper.client() as client:
        version = client.publish(model)
        client.sleep(2)
        client.wake_up(["weights"])
        assert_waits(sleeper)
        client.wake_up(["kv_cache"])
        assert_matches(client, model, version)


@pytest.mark.parametrize("level", [1, 2])
def test_running_samples_wake_to_what_was_published_meanwhile(sleeper, level):
    before = perturb(build_model("dense"), seed=2)
    after = adapted(3, perturb(build_model("dense"), seed=2)) if level == 1 else perturb(build_model("dense"), seed=4)
    with sleeper.client() as client, ThreadPoolExecutor() as threads:
        version = client.publish(before)
        sampling = threads.submit(client.generate, PROMPTS, max_tokens=300, ignore_eos=True)
        sleeper.wait_until(lambda status: status.engines[0].samples)
        client.sleep(level)
        with pytest.raises(WeightsError, match=r"(?i)dora|not a LoRA factor"):
            client.publish(adapted(1, use_dora=True))
        models = {version: before, client.publish(after): after}
        assert not sampling.done()
        client.wake_up()
        for prompt, sample in zip(PROMPTS, sampling.result().samples, strict=True):
            assert (len(sample.token_ids), sample.versions[-1]) == (300, version + 1)
            assert worst_error(models, prompt, sample) < TOLERANCE
    assert sleeper.status().engines[0].restarts == 0


def test_a_new_gateway_wakes_its_engines(sleeper):
    model = perturb(build_model("dense"), seed=5)
    with sleeper.client() as client:
        version, pid = client.publish(model), sleeper.status().engines[0].pid
        client.sleep(2)
        sleeper.gateway().kill()
        assert_matches(client, model, version)
    assert sleeper.status().engines[0].pid == pid


def test_an_engine_that_starts_during_a_sleep_takes_no_samples(sleeper):
    model = perturb(build_model("dense"), seed=6)
    with sleeper.client() as client:
        version, pid = client.publish(model), sleeper.status().engines[0].pid
        client.sleep()
        os.kill(pid, signal.SIGKILL)
        sleeper.wait_until(lambda status: status.engines[0].state == "ready" and status.engines[0].pid != pid)
        assert_waits(sleeper)
        client.wake_up()
        assert_matches(client, model, version)


def test_mistakes_are_named(sleeper, fleet):
    with sleeper.client() as client, fleet.client() as sleepless:
        for call, message in [
            (sleepless.sleep, "sleepMode"),
            (lambda: client.sleep(3), "level"),
            (lambda: client.sleep(pool="judge"), "no pool 'judge'"),
            (lambda: client.wake_up(["cache"]), "no tag 'cache'"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                call()


@pytest.mark.gpu
def test_on_a_gpu_sleep_frees_the_memory_and_a_wake_gives_the_same_logprobs(tmp_path):
    from vllm.third_party import pynvml

    def held():
        ours = {child.pid for child in psutil.Process(fleet.status().engines[0].pid).children(recursive=True)}
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return sum(user.usedGpuMemory for user in users if user.pid in ours)

    pynvml.nvmlInit()
    arguments = ENGINE_ARGS | {"kv_cache_memory_bytes": 24 << 30, "gpu_memory_utilization": 0.2, "max_num_seqs": 8}
    spec = spec_for(random_checkpoint("0.6B", tmp_path / "model"), arguments, device="gpu", sleepMode=True)
    with running_fleet(tmp_path, spec) as fleet, fleet.client() as client:
        first = greedy(client)
        client.publish(random_model("0.6B"))
        before, awake = greedy(client), held()
        for level in (1, 2):
            client.sleep(level)
            print(f"level {level}: {held() / 1e9:.2f} GB of {awake / 1e9:.2f} GB are still held")
            assert held() < 0.1 * awake
            client.wake_up()
            assert greedy(client) == before != first
