"""Two real engines whose samples are cut every five tokens, and by updates, drains and deaths besides."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rollfleet import Prompt
from tests.support.architectures import build_model
from tests.support.fleets import engine_processes, running_fleet
from tests.support.models import byte_tokenizer, tiny_checkpoint
from tests.support.reference import worst_error

TOLERANCE = 0.08
PROMPT = [5, 80, 300, 17]
LONG = {"n": 4, "max_tokens": 400, "ignore_eos": True}
# Published models give these two the same logit, so the seed alone picks between them, whatever the version.
TWINS = [10, 11]
SEEDED = LONG | {"seed": 7, "allowed_token_ids": TWINS}


class Trainer:
    """Publishes two very different models in turn, and remembers which each version is."""

    def __init__(self, client):
        self.client = client
        self._both = [build_model("dense", seed) for seed in (0, 1)]
        for model in self._both:
            model.lm_head.weight.data[TWINS] = 0
        self.models = {0: build_model("dense")}
        self.publish()

    def publish(self):
        model = self._both[len(self.models) % 2]
        self.models[self.client.publish(model)] = model

    def check(self, groups, length):
        for group in groups:
            for sample in group.samples:
                assert len(sample.token_ids) == length
                assert sample.versions == sorted(sample.versions)
                assert worst_error(self.models, group.prompt_token_ids, sample) < TOLERANCE


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    spec = {"model": tiny_checkpoint(folder / "model"), "replicas": 2, "rollout": {"tokensPerChunk": 5}}
    with running_fleet(folder, spec, standby=True) as running:
        yield running


@pytest.fixture(scope="module")
def trainer(fleet):
    with fleet.client() as client:
        yield Trainer(client)


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


def ids_of(groups):
    return [sample.token_ids for sample in groups.samples]


def busy(fleet):
    """The first engine, once both have samples."""
    return fleet.wait_until(lambda status: all(engine.samples for engine in status.engines), 60).engines[0]


def test_max_tokens_is_exact_across_three_interruptions(trainer):
    groups = trainer.client.generate([PROMPT] * 2, n=3, max_tokens=16, ignore_eos=True, logprobs=2)
    trainer.check(groups, 16)
    assert {(sample.finish_reason, len(sample.top_logprobs)) for sample in groups.samples} == {("length", 16)}


@pytest.mark.parametrize("min_tokens", [4, 5, 6, 12])
def test_min_tokens_holds_across_interruptions(trainer, min_tokens):
    (sample,) = trainer.client.generate([PROMPT], min_tokens=min_tokens, logit_bias={2: 100}).samples
    assert (sample.finish_reason, sample.token_ids.index(2)) == ("stop", min_tokens)


@pytest.mark.parametrize(("length", "min_tokens", "expected"), [(5, 0, 5), (6, 0, 6), (13, 0, 13), (3, 7, 8)])
def test_a_stop_string_may_straddle_interruptions(trainer, length, min_tokens, expected):
    letter = byte_tokenizer().convert_tokens_to_ids("z")
    options = {"allowed_token_ids": [letter], "stop": ["z" * length], "min_tokens": min_tokens, "max_tokens": 30}
    (sample,) = trainer.client.generate([[letter] * 20], **options).samples
    assert (sample.finish_reason, sample.stop_reason) == ("stop", "z" * length)
    assert (sample.token_ids, sample.text) == ([letter] * expected, "z" * (expected - length))


def test_penalties_remember_tokens_from_before_an_interruption(trainer):
    options = {"allowed_token_ids": list(range(100, 112)), "temperature": 0, "max_tokens": 12}
    biased = {"logit_bias": dict.fromkeys(range(100, 112), 20)}
    for penalty in ({"repetition_penalty": 100, **biased}, {"frequency_penalty": 2, "presence_penalty": 2}):
        (sample,) = trainer.client.generate([PROMPT], **options, **penalty).samples
        assert sorted(sample.token_ids) == list(range(100, 112))


def test_engines_do_not_draw_the_same_samples(trainer):
    groups = trainer.client.generate([PROMPT] * 2, max_tokens=5, ignore_eos=True)
    assert groups.samples[0].token_ids != groups.samples[1].token_ids


def test_a_seed_and_a_grammar_go_on_through_updates(trainer, threads):
    uninterrupted = ids_of(trainer.client.generate([PROMPT], **SEEDED))
    grammar = Prompt(PROMPT, sampling={"structured_outputs": {"regex": "([0-9][x-z]){100}"}})
    work = threads.submit(trainer.client.generate, [Prompt(PROMPT, sampling=SEEDED), grammar], max_tokens=400)
    while not work.done():
        trainer.publish()
    *seeded, structured = work.result().samples
    assert [sample.token_ids for sample in seeded] == uninterrupted
    assert len({tuple(ids) for ids in uninterrupted}) == 4
    assert re.fullmatch("([0-9][x-z]){100}", structured.text)
    assert min(len(set(sample.versions)) for sample in (*seeded, structured)) > 1


def test_200_updates_under_load_end_each_sample_once_with_true_labels(trainer, threads):
    def publish_all():
        for _ in range(200):
            trainer.publish()

    def prompts():
        while not publishing.done():
            yield PROMPT

    publishing = threads.submit(publish_all)
    groups = list(trainer.client.stream(prompts(), n=2, max_tokens=30, ignore_eos=True, max_in_flight=4))
    publishing.result()
    assert sorted(group.index for group in groups) == list(range(len(groups)))
    trainer.check(groups, 30)
    assert any(len(set(sample.versions)) > 1 for group in groups for sample in group.samples)


def test_a_killed_actor_is_replaced_at_the_current_version_and_leaves_nothing(fleet, trainer, threads):
    trainer.publish()
    uninterrupted = ids_of(trainer.client.generate([PROMPT], **SEEDED))
    work = threads.submit(trainer.client.generate, [PROMPT] * 2, **LONG)
    pinned = threads.submit(trainer.client.generate, [PROMPT], **SEEDED)
    victim = busy(fleet)
    actor = psutil.Process(victim.pid)
    family = actor.children(recursive=True)
    mapped = {part.path for process in (actor, *family) for part in process.memory_maps() if "/dev/shm/" in part.path}
    actor.kill()
    trainer.check(work.result(), 400)
    assert ids_of(pinned.result()) == uninterrupted
    status = fleet.wait_until(lambda status: status.engines[0].restarts and status.engines[0].state == "ready")
    assert status.engines[0].version == status.version == max(trainer.models)
    assert [process for process in family if process.is_running() and process.status() != psutil.STATUS_ZOMBIE] == []
    assert [path for path in mapped if Path(path).exists()] == []
    groups = trainer.client.generate([PROMPT] * 4, max_tokens=8, ignore_eos=True)
    trainer.check(groups, 8)
    assert {version for sample in groups.samples for version in sample.versions} == {status.version}


@pytest.mark.parametrize(
    ("part", "number", "cause"),
    [(1, signal.SIGKILL, "has died"), (1, signal.SIGSTOP, "frozen"), (0, signal.SIGSTOP, "silent")],
    ids=["core killed", "core frozen", "actor frozen"],
)
def test_a_dead_or_frozen_process_costs_no_sample(fleet, trainer, threads, part, number, cause):
    fleet.wait_ready()
    work = threads.submit(trainer.client.generate, [PROMPT] * 2, **LONG)
    victim = busy(fleet)
    process = engine_processes(victim.pid)[part]
    process.send_signal(number)
    trainer.publish()
    trainer.check(work.result(), 400)
    status = fleet.wait_until(lambda status: status.engines[0].restarts > victim.restarts)
    assert cause in status.engines[0].reason or "update failed" in status.engines[0].reason
    assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_a_restarted_gateway_adopts_its_engines_and_the_client_rides_it_out(fleet, trainer, threads):
    before = fleet.wait_ready()
    work = threads.submit(trainer.client.generate, [PROMPT] * 2, **LONG)
    busy(fleet)
    fleet.gateway().kill()
    time.sleep(0.1)
    trainer.publish()
    groups = work.result()
    trainer.check(groups, 400)
    assert [(group.index, len(group.samples)) for group in groups] == [(0, 4), (1, 4)]
    after = fleet.wait_until(lambda status: [engine.version for engine in status.engines] == [before.version + 1] * 2)
    assert [engine.pid for engine in after.engines] == [engine.pid for engine in before.engines]


def test_a_drained_engine_hands_its_samples_over(fleet, trainer, threads):
    fleet.wait_ready()
    work = threads.submit(trainer.client.generate, [PROMPT] * 2, **LONG)
    victim = busy(fleet)
    trainer.client.drain(victim.name)
    assert not psutil.pid_exists(victim.pid) or psutil.Process(victim.pid).status() == psutil.STATUS_ZOMBIE
    trainer.check(work.result(), 400)
