"""An engine whose step is overdue, on a fake clock."""

import asyncio
from contextlib import asynccontextmanager, closing

import pytest

from rollfleet.prompts import AskMaker
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.call import Call
from tests.support.simulated_cluster import SimulatedCluster, simulated_fleet, spec_of, until

pytestmark = pytest.mark.looptime


@asynccontextmanager
async def one_long_sample(replicas):
    cluster = SimulatedCluster(step_s=0.1)
    async with simulated_fleet(spec_of(replicas=replicas), cluster) as fleet:
        await until(lambda: len(fleet.serving()) == replicas)
        with closing(Call(fleet, "policy", Backlog())) as call:
            await call.submit([AskMaker({"max_tokens": 10_000}).make(0, [1])[0]])
            yield fleet, [process.engine for process in cluster.running()]


def holder(fleet):
    return [engine.samples for engine in fleet.status().engines].index(1)


async def test_its_samples_leave_once_and_it_serves_again_when_its_step_ends():
    async with one_long_sample(replicas=3) as (fleet, engines):
        holders = []
        for _ in range(2):
            holders.append(holder(fleet))
            engines[holders[-1]].stalled = True
            await asyncio.sleep(2)
        assert holders[0] != holders[1] == holder(fleet)
        assert (sum(engine.stalled for engine in fleet.status().engines), len(fleet.router("policy").lanes)) == (2, 1)
        for engine in engines:
            engine.stalled = False
        await asyncio.sleep(2)
        assert (len(fleet.router("policy").lanes), {engine.restarts for engine in fleet.status().engines}) == (3, {0})


async def test_its_samples_stay_until_there_is_another_engine():
    async with one_long_sample(replicas=1) as (fleet, (engine,)):
        engine.stalled = True
        await asyncio.sleep(5)
        assert holder(fleet) == 0
        fleet.want(spec_of(replicas=2))
        await asyncio.sleep(5)
        assert holder(fleet) == 1
