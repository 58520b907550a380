"""Random schedules of faults and changes, on a fake clock. Each seed gives one schedule, and checks every promise."""

import asyncio
import random
from array import array
from collections import defaultdict
from contextlib import closing

import looptime
import pytest

from rollfleet.prompts import AskMaker
from rollfleet.results import read_group
from rollfleet.wire.samples import Refused
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.call import Call
from tests.support.simulated_cluster import SimulatedCluster, simulated_fleet, spec_of, until
from tests.support.simulated_engine import POISON, check_sample

SCHEDULES = 1000
PER_TEST = 100
EVENTS = {
    "submit": 6,
    "publish": 4,
    "kill": 1,
    "crash": 1,
    "freeze": 1,
    "stall": 1,
    "bad_commit": 1,
    "drain": 1,
    "scale": 1,
    "abandon": 1,
}


class Schedule:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.mode = rng.choice(["recompute", "keep", "drain"])
        self.rollout = {"onWeightUpdate": self.mode, "tokensPerChunk": rng.choice([0, 0, 1, 4])}
        self.cluster = SimulatedCluster(
            max_num_seqs=rng.choice([2, 4, 16]),
            step_s=0.3,
            start_s=rng.uniform(0.5, 3),
            latency=lambda: rng.uniform(0, 0.05),
            update_s=lambda: rng.choice([0.01, 0.1, 0.5, 4]),
        )
        self.backlog = Backlog()
        self.asked = []
        self.published = 0
        self.poisoned = seed % 10 == 0
        self.streams = seed % 4 == 1
        self.streamed = defaultdict(bytes)
        self.publishing = asyncio.Lock()

    async def run(self):
        rng = self.random
        async with simulated_fleet(self.spec(rng.randint(1, 3)), self.cluster, standby=rng.random() < 0.5) as fleet:
            self.fleet = fleet
            with closing(Call(fleet, "policy", self.backlog, self.note_step if self.streams else None)) as self.call:
                async with asyncio.timeout(3600), asyncio.TaskGroup() as tasks:
                    for event in rng.choices(list(EVENTS), list(EVENTS.values()), k=16):
                        tasks.create_task(getattr(self, event)())
                        await asyncio.sleep(rng.expovariate(1.5))
                    fleet.want(self.spec(2))
                await self.check_answers()
            await until(self.settled, every=1)
        assert not self.cluster.processes
        assert not self.cluster.reserved

    def spec(self, replicas):
        return spec_of(replicas=replicas, rollout=self.rollout)

    async def submit(self):
        rng = self.random
        for _ in range(rng.randint(1, 2)):
            prompt = [rng.randrange(600) for _ in range(3)]
            if self.poisoned:
                prompt[0], self.poisoned = POISON, False
            sampling = {
                "n": rng.choice([1, 2, 5]),
                "max_tokens": rng.randint(1, 16),
                "seed": rng.choice([None, None, 1]),
            }
            ask, _ = AskMaker(sampling).make(len(self.asked), prompt)
            self.asked.append((prompt, ask, self.published))
            await self.call.submit([ask])

    async def publish(self):
        async with self.publishing:
            self.published = await self.fleet.weights.publish()

    async def kill(self):
        if self.cluster.processes:
            self.random.choice(list(self.cluster.processes)).die()

    async def crash(self):
        if process := self.any_running():
            process.engine.crash_core()

    async def freeze(self):
        if process := self.any_running():
            process.freeze()

    async def stall(self):
        if process := self.any_running():
            process.engine.stalled = True
            await asyncio.sleep(self.random.uniform(0, 4))
            process.engine.stalled = False

    async def bad_commit(self):
        if process := self.any_running():
            process.fails_to_commit = True

    async def drain(self):
        if self.fleet.slots:
            await self.fleet.drain_engine(self.random.choice(list(self.fleet.slots)))

    async def scale(self):
        self.fleet.want(self.spec(self.random.randint(0, 4)))

    async def abandon(self):
        with closing(Call(self.fleet, "policy", self.backlog)) as call:
            await call.submit([AskMaker({"n": 3, "max_tokens": 10_000}).make(0, [1])[0]])
            await asyncio.sleep(self.random.uniform(0, 2))

    def note_step(self, prompt, sample, tokens):
        self.streamed[prompt, sample] += tokens.ids

    def any_running(self):
        return self.random.choice(self.cluster.running() or [None])

    async def check_answers(self):
        answers = []
        async with asyncio.timeout(1200):
            while len(answers) < len(self.asked):
                await self.call.has_replies.wait()
                with self.call.delivering() as replies:
                    answers += replies
        assert sorted(answer.index for answer in answers) == list(range(len(self.asked)))
        for answer in answers:
            prompt, ask, published_before = self.asked[answer.index]
            cannot_move = ask.sampling.seed is not None or self.mode == "drain"
            if isinstance(answer, Refused) and self.streams and cannot_move:
                assert "was streamed" in answer.failure.message
                continue
            assert isinstance(answer, Refused) == (prompt[0] == POISON), answer
            if isinstance(answer, Refused):
                assert answer.failure.type == "SampleError"
                continue
            samples = read_group(answer, ask.content, None).samples
            assert len(samples) == ask.sampling.n
            for index, sample in enumerate(samples):
                assert (
                    not self.streams or array("i", self.streamed[answer.index, index]).tolist() == sample.token_ids[:-1]
                )
                check_sample(prompt, sample, ask.sampling.max_tokens, seeded=ask.sampling.seed is not None)
                assert sample.versions[0] >= published_before
                assert self.mode != "drain" or len(set(sample.versions)) == 1

    def settled(self):
        status = self.fleet.status()
        engines = [process.engine for process in self.cluster.running() if not process.frozen]
        return (
            [(engine.state, engine.version, engine.samples) for engine in status.engines]
            == [("ready", self.published, 0)] * 2
            and [(engine.version, engine.requests) for engine in engines] == [(self.published, {})] * 2
            and (status.pools[0].waiting, self.backlog.samples) == (0, 0)
        )


@pytest.mark.parametrize("first_seed", range(0, SCHEDULES, PER_TEST))
def test_every_promise_holds(first_seed, caplog):
    caplog.set_level("ERROR")
    for seed in range(first_seed, first_seed + PER_TEST):
        with asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(noop_cycles=0)) as runner:
            try:
                runner.run(Schedule(seed).run())
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
    assert not caplog.records
