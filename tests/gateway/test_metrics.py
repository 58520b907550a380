"""/metrics, on simulated engines and a fake clock."""

import asyncio
from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry

from rollfleet.prompts import AskMaker
from rollfleet_runtime.fleet.cluster import Node
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.call import Call
from rollfleet_runtime.metrics.gauges import Gauges
from tests.support.simulated_cluster import SimulatedCluster, simulated_fleet, spec_of, until
from tests.support.simulated_engine import NOT_A_NUMBER

pytestmark = pytest.mark.looptime


def reading(fleet, name, **labels):
    registry = CollectorRegistry()
    registry.register(Gauges(fleet))
    registry.register(fleet.meters.registry)
    samples = [each for family in registry.collect() for each in family.samples if each.name == f"rollfleet_{name}"]
    assert samples, name
    return sum(each.value for each in samples if each.labels.items() >= labels.items())


async def submit(call, *prompts, **sampling):
    await call.submit([AskMaker(sampling).make(index, prompt)[0] for index, prompt in enumerate(prompts)])


async def test_tokens_are_counted_once_across_chunks_and_staleness_from_a_groups_oldest_token():
    spec = spec_of(replicas=2, rollout={"tokensPerChunk": 7})
    async with simulated_fleet(spec, SimulatedCluster(step_s=0.1)) as fleet:
        await until(lambda: len(fleet.serving()) == 2)
        with closing(Call(fleet, "policy", Backlog())) as call:
            await submit(call, [1], n=3, max_tokens=50)
            await asyncio.sleep(2.5)
            assert 0 < reading(fleet, "generated_tokens_total") < 150
            assert reading(fleet, "running_samples") == 3
            for _ in range(2):
                await fleet.weights.publish()
            await asyncio.sleep(10)
            await submit(call, [1], [NOT_A_NUMBER], max_tokens=1)
            await asyncio.sleep(2)
        assert reading(fleet, "generated_tokens_total") == 151
        assert (reading(fleet, "finished_samples_total"), reading(fleet, "failed_groups_total")) == (4, 1)
        assert [reading(fleet, "group_staleness_versions_bucket", le=f"{le}.0") for le in range(3)] == [1, 1, 2]


async def test_an_engine_that_is_slow_to_update_shows_its_lag():
    cluster = SimulatedCluster()
    async with simulated_fleet(spec_of(), cluster) as fleet:
        await until(fleet.serving)
        cluster.update_s = lambda: 60
        await fleet.weights.publish()
        assert (reading(fleet, "version"), reading(fleet, "version_lag")) == (1, 1)


@pytest.mark.parametrize("cause", ["died", "unreachable", "update", "node"])
async def test_a_restart_is_counted_once_under_its_cause(cause):
    cluster = SimulatedCluster()
    async with simulated_fleet(spec_of(), cluster) as fleet:
        await until(fleet.serving)
        assert reading(fleet, "engine_restarts_total") == 0
        (process,) = cluster.running()
        if cause == "update":
            process.fails_to_commit = True
            await fleet.weights.publish()
        elif cause == "node":
            cluster.alive_nodes = [Node(id="other", address="", cpus=1)]
        else:
            (process.die if cause == "died" else process.freeze)()
        await asyncio.sleep(30)
        await fleet.drain_engine(fleet.serving()[0].name)
        assert reading(fleet, "engine_restarts_total") == reading(fleet, "engine_restarts_total", cause=cause) == 1
