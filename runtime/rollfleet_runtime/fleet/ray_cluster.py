"""The fleet's machines through Ray.

Each host of a place has a placement group with a bundle per rank. Groups and actors are named and detached, and places
are kept in Ray's key-value store, so all of them outlive a gateway. Ray's blocking calls run in threads.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec
import ray
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollfleet.wire.status import POD_LABEL, POOL_LABEL, REPLICA_LABEL, REVISION_LABEL
from rollfleet_runtime.engine.actor import EngineActor
from rollfleet_runtime.fleet.cluster import EngineLostError, Node, Place
from rollfleet_runtime.fleet.ray_process import Host, RayProcess, ray_errors

NAMESPACE = "rollfleet"
_RESERVE_S = 60.0
# An engine claims little of its bundles, which leaves room for its standby and for a colocated trainer.
_GPU_SHARE = 0.01
_CPU_BUNDLE = 0.01

_Actor = ray.remote(EngineActor)


@ray.remote(num_cpus=0, num_gpus=_GPU_SHARE)
def _gpu_of_bundle() -> str:
    return str(ray.get_gpu_ids()[0])


class RayCluster:
    def __init__(self) -> None:
        self._groups: dict[str, list[PlacementGroup]] = {}
        self._gpus: dict[str, list[list[str]]] = {}
        self._joined: dict[str, int] = {}
        # One thread keeps a cancelled launch ahead of the release that must find its actors.
        self._thread = ThreadPoolExecutor(1, "ray")

    async def nodes(self) -> list[Node]:
        alive = [_read_node(node) for node in await self._ask(ray.nodes) if node["Alive"]]
        self._joined = {node.id: self._joined.get(node.id, time.monotonic_ns()) for node in alive}
        # A restarted container joins as a new node before Ray has noticed the old one's death.
        return list({node.pod or node.id: node for node in sorted(alive, key=lambda n: self._joined[n.id])}.values())

    async def places(self) -> list[Place]:
        def read() -> list[Place]:
            keys = internal_kv._internal_kv_list(b"", namespace=NAMESPACE)
            records = (internal_kv._internal_kv_get(key, namespace=NAMESPACE) for key in keys)
            return [msgspec.json.decode(record, type=Place) for record in records]

        return await self._ask(read)

    async def reserve(self, place: Place) -> list[RayProcess]:
        with ray_errors():
            groups = self._groups[place.name] = await self._ask(lambda: _reserve(place))
            try:
                async with asyncio.timeout(_RESERVE_S):
                    await asyncio.gather(*(group.ready() for group in groups))
                    self._gpus[place.name] = await asyncio.gather(*(_gpus_of(group, place) for group in groups))
            except TimeoutError:
                raise EngineLostError("another Ray job holds its devices, or its node is out of reach") from None
            return await self._ask(lambda: _left_in(place))

    async def launch(self, place: Place) -> RayProcess:
        def create() -> RayProcess:
            life = time.time_ns()
            share = {"num_gpus": _GPU_SHARE} if place.settings.device == "gpu" else {}
            hosts = []
            for index, (group, gpus) in enumerate(zip(self._groups[place.name], self._gpus[place.name], strict=True)):
                options = _Actor.options(
                    name=f"{place.name}/{life}/{index}",
                    lifetime="detached",
                    num_cpus=0,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
                    **share,
                )
                hosts.append(Host(options.remote(place.settings, gpus), place.nodes[index].id))
            return RayProcess(hosts)

        with ray_errors():
            return await self._ask(create)

    async def release(self, place: Place) -> None:
        await asyncio.gather(*(process.kill() for process in await self._ask(lambda: _left_in(place))))
        await self._ask(lambda: _release(place))
        self._groups.pop(place.name, None)
        self._gpus.pop(place.name, None)

    async def _ask[T](self, call: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)


def _read_node(node: dict[str, Any]) -> Node:
    labels, resources = node["Labels"], node["Resources"]
    return Node(
        id=node["NodeID"],
        address=node["NodeManagerAddress"],
        cpus=resources.get("CPU", 0),
        gpus=int(resources.get("GPU", 0)),
        pool=labels.get(POOL_LABEL),
        pod=labels.get(POD_LABEL),
        replica=labels.get(REPLICA_LABEL),
        revision=labels.get(REVISION_LABEL),
    )


def _reserve(place: Place) -> list[PlacementGroup]:
    internal_kv._internal_kv_put(place.name, msgspec.json.encode(place), namespace=NAMESPACE)
    bundles = [{"GPU": 1.0} if place.settings.device == "gpu" else {"CPU": _CPU_BUNDLE}] * place.settings.ranks_per_host
    groups = []
    for index, node in enumerate(place.nodes):
        name = f"{place.name}/{index}"
        try:
            groups.append(ray.util.get_placement_group(name))
        except ValueError:
            on_node = [{"ray.io/node-id": node.id}] * len(bundles)
            groups.append(
                ray.util.placement_group(bundles, "STRICT_PACK", name, "detached", bundle_label_selector=on_node)
            )
    return groups


def _release(place: Place) -> None:
    for index in range(len(place.nodes)):
        with suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(f"{place.name}/{index}"))
    internal_kv._internal_kv_del(place.name, namespace=NAMESPACE)


async def _gpus_of(group: PlacementGroup, place: Place) -> list[str]:
    """The GPUs that the engine must see, where they are more than the one that Ray shows its actor."""
    if place.settings.device == "cpu" or place.settings.ranks_per_host == 1:
        return []
    bundles = (PlacementGroupSchedulingStrategy(group, index) for index in range(place.settings.ranks_per_host))
    return await asyncio.gather(*(_gpu_of_bundle.options(scheduling_strategy=bundle).remote() for bundle in bundles))


def _left_in(place: Place) -> list[RayProcess]:
    """Oldest first, which puts an engine before its standby."""
    lives: dict[int, dict[int, Host]] = {}
    for name in ray.util.list_named_actors():
        if name.startswith(f"{place.name}/"):
            life, index = map(int, name.split("/")[1:])
            with suppress(ValueError):
                lives.setdefault(life, {})[index] = Host(ray.get_actor(name), place.nodes[index].id)
    return [RayProcess([hosts[index] for index in sorted(hosts)]) for _, hosts in sorted(lives.items()) if hosts]
