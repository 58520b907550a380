"""The life of engines, on a fake clock."""

import asyncio
from itertools import pairwise

import pytest

from rollfleet_runtime.fleet.cluster import Node
from tests.support.simulated_cluster import SimulatedCluster, SimulatedWeights, simulated_fleet, spec_of, until

pytestmark = pytest.mark.looptime


def now():
    return asyncio.get_running_loop().time()


async def test_failed_starts_back_off_and_say_why():
    cluster = SimulatedCluster()
    async with simulated_fleet(spec_of(engineArgs={"bad": 1}), cluster) as fleet:
        fleet.weights.loaded = False
        await asyncio.sleep(300)
        status = fleet.status()
    assert [round(later - earlier) for earlier, later in pairwise(cluster.starts)][:8] == [0, 1, 3, 7, 15, 31, 60, 60]
    assert (status.engines[0].state, status.engines[0].failures) == ("failed", len(cluster.starts))
    assert status.problem == "pool policy has no ready engine: policy-0 failed: unknown engine argument: bad"


async def test_a_slow_start_and_a_long_update_are_not_taken_for_death():
    cluster = SimulatedCluster(start_s=900, update_s=lambda: 120)
    async with simulated_fleet(spec_of(), cluster) as fleet:
        await until(fleet.serving, timeout=2000, every=5)
        await fleet.weights.publish()
        await until(lambda: fleet.status().engines[0].version == 1, every=5)
        assert fleet.status().engines[0].restarts == 0


async def test_a_silent_engine_is_replaced_by_its_standby_which_takes_no_traffic_until_it_has_caught_up():
    cluster = SimulatedCluster(update_s=lambda: 1)
    async with simulated_fleet(spec_of(), cluster, standby=True) as fleet:
        await until(lambda: fleet.status().engines and fleet.status().engines[0].standby)
        for _ in range(3):
            await fleet.weights.publish()
        await until(lambda: fleet.status().engines[0].version == 3)
        engine, standby = cluster.processes
        engine.freeze()
        frozen_at = now()
        await until(lambda: fleet.status().engines[0].state == "syncing")
        assert now() - frozen_at < 12
        await until(lambda: fleet.router("policy").lanes)
        assert (cluster.running(), standby.engine.version) == ([standby], 3)


async def test_a_new_gateway_adopts_engines_and_brings_them_up_to_date():
    cluster, weights = SimulatedCluster(), SimulatedWeights()
    async with simulated_fleet(spec_of(replicas=2), cluster, weights, stop_engines=False) as fleet:
        await until(lambda: len(fleet.serving()) == 2)
    await weights.publish()
    async with simulated_fleet(spec_of(replicas=2), cluster, weights) as fleet:
        await until(lambda: len(fleet.serving()) == 2)
        assert [(engine.pid, engine.version) for engine in fleet.status().engines] == [(1, 1), (2, 1)]


async def test_pods_are_drained_evicted_and_lost():
    def pod(name, life=0):
        return Node(id=f"{name}{life}", address="", cpus=1, pool="policy", pod=name, revision="r")

    def occupied():
        return sorted(engine.node for engine in fleet.status().engines if engine.state == "ready")

    cluster = SimulatedCluster()
    cluster.alive_nodes = [pod("a"), pod("b"), pod("c")]
    async with simulated_fleet(spec_of(), cluster) as fleet:
        fleet.want(spec_of(), {"policy": "r"})
        await until(lambda: occupied() == ["a", "b", "c"])
        fleet.want(spec_of(), {"policy": "r"}, drain=["b"])
        assert fleet.status().drained == []
        await fleet.drain_pod("c")
        await asyncio.sleep(5)
        assert (occupied(), fleet.status().drained) == (["a"], ["b", "c"])
        cluster.alive_nodes = [pod("b"), pod("c", life=1)]
        await asyncio.sleep(5)
        assert (occupied(), len(cluster.reserved)) == (["c"], 1)
