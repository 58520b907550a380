"""A real engine of two ranks, under `onWeightUpdate: drain`, and what `rollfleet up` leaves when it stops."""

import gzip
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.architectures import build_model
from tests.support.fleets import engine_processes, running_fleet
from tests.support.models import tiny_checkpoint
from tests.support.reference import worst_error

PROMPT = [5, 80, 300, 17]
MODELS = {version: build_model("dense", version) for version in (0, 1)}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    model = str(tiny_checkpoint(tmp_path_factory.mktemp("model")))
    return {"model": model, "tensorParallelSize": 2, "rollout": {"onWeightUpdate": "drain"}}


@pytest.fixture(scope="module")
def fleet(spec, tmp_path_factory):
    with running_fleet(tmp_path_factory.mktemp("fleet"), spec) as running:
        yield running


def test_running_samples_finish_on_their_version_and_new_ones_wait(fleet):
    with fleet.client() as client, ThreadPoolExecutor() as threads:
        client.generate([PROMPT], max_tokens=1)
        work = threads.submit(client.generate, [PROMPT], n=2, max_tokens=600, ignore_eos=True)
        fleet.wait_until(lambda status: status.engines[0].samples)
        assert client.publish(MODELS[1]) == 1
        (new,) = client.generate([PROMPT], max_tokens=8, ignore_eos=True).samples
        old = work.result().samples
    assert [set(sample.versions) for sample in (*old, new)] == [{0}, {0}, {1}]
    assert max(worst_error(MODELS, PROMPT, sample) for sample in (*old, new)) < 0.08


def test_a_profile_has_each_ranks_steps_and_costs_no_sample(fleet, tmp_path):
    with fleet.client() as client, ThreadPoolExecutor() as threads:
        profiling = threads.submit(fleet.command, "profile", "policy-0", "--steps=3", "--output", tmp_path)
        while not profiling.done():
            (sample,) = client.generate([PROMPT], max_tokens=20, ignore_eos=True).samples
            assert worst_error(MODELS, PROMPT, sample) < 0.08
    assert profiling.result().returncode == 0, profiling.result().stderr
    for rank in range(2):
        events = json.loads(gzip.decompress((tmp_path / f"policy-0-rank{rank}.pt.trace.json.gz").read_bytes()))
        names = [event.get("name", "") for event in events["traceEvents"]]
        assert sum(name.startswith("step: ") for name in names) == 3
        assert "aten::linear" in names
    assert fleet.status().engines[0].restarts == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_loss_of_one_rank_is_found_and_leaves_no_shared_memory(fleet, number):
    with fleet.client() as client, ThreadPoolExecutor() as threads:
        work = threads.submit(client.generate, [PROMPT], max_tokens=300, ignore_eos=True)
        engine = fleet.wait_until(lambda status: status.engines[0].samples).engines[0]
        _, core, ranks = engine_processes(engine.pid)
        mapped = {part.path for process in (core, *ranks) for part in process.memory_maps() if "/dev/shm/" in part.path}
        ranks[1].send_signal(number)
        (sample,) = work.result().samples
    assert len(sample.token_ids) == 300
    assert worst_error(MODELS, PROMPT, sample) < 0.08
    assert fleet.status().engines[0].restarts == engine.restarts + 1
    assert mapped
    assert [path for path in mapped if Path(path.removesuffix(" (deleted)")).exists()] == []


def test_an_engine_that_cannot_start_says_why(fleet, spec, tmp_path):
    broken = tiny_checkpoint(tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"not weights")
    pools = [
        {"name": "argument", "model": spec["model"], "engineArgs": {"max_model_length": 64}},
        {"name": "weights", "model": str(broken)},
    ]
    fleet.want({**spec, "auxiliary": pools})
    status = fleet.wait_until(lambda status: sum(bool(engine.failures) for engine in status.engines) == 2)
    assert "max_model_length, which this vLLM does not know. Did you mean max_model_len?" in status.pools[1].problem
    assert "SafetensorError" in status.pools[2].problem
    assert status.ready


def test_the_log_is_quiet_and_names_each_engine(fleet):
    def relayed():
        vllms = [each for each in fleet.logged() if each["logger"].startswith("vllm")]
        return {(each["engine"], each["level"]) for each in vllms if "SafetensorError" in each["message"]}

    fleet.wait_until(lambda _: relayed() == {("weights-0", "ERROR")}, 30)
    records = fleet.logged()
    assert [each for each in records if "engine" not in each and not each["message"].startswith("Version")] == []
    assert {(each["engine"], each["cause"]) for each in records if "cause" in each} >= {("weights-0", "start")}


def test_sigint_stops_all_of_it(fleet):
    assert fleet.stop_with(signal.SIGINT) == (0, [])
