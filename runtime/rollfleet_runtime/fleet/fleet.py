"""All pools and their engines, brought level with what is wanted a few times a second."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from rollfleet.errors import InvalidRequestError
from rollfleet.manifest import POLICY, RolloutClusterSpec
from rollfleet.wire.samples import Tick
from rollfleet.wire.status import FleetStatus, PoolStatus
from rollfleet_runtime.fleet.cluster import Cluster, Node, Place
from rollfleet_runtime.fleet.handle import EngineHandle
from rollfleet_runtime.fleet.placement import Occupant, plan
from rollfleet_runtime.fleet.roster import Roster
from rollfleet_runtime.fleet.slot import Duty, Slot
from rollfleet_runtime.link.settings import ModelLimits
from rollfleet_runtime.metrics.meters import Meters
from rollfleet_runtime.rollouts.router import Router

RECONCILE_S = 0.5


class Weights(Protocol):
    @property
    def version(self) -> int: ...
    @property
    def revision(self) -> str | None: ...
    @property
    def loaded(self) -> bool: ...
    async def admit(self, target: EngineHandle, on_current: Callable[[], None]) -> None: ...


class Fleet:
    def __init__(
        self,
        spec: RolloutClusterSpec,
        cluster: Cluster,
        roster: Roster,
        weights: Weights,
        meters: Meters,
        standby: bool = True,
    ) -> None:
        self.roster = roster
        self.slots = roster.slots
        self.weights = weights
        self.meters = meters
        self.limits: dict[str, ModelLimits] = {}
        self._spec = spec
        self.pools = {pool.name: pool for pool in spec.pools()}
        self._cluster = cluster
        self._standby = standby
        self._routers: dict[str, Router] = {}
        self._revisions: Mapping[str, str] | None = None
        self._nodes: list[Node] = []
        self._drain_pods: set[str] = set()
        self._evicted_nodes: set[str] = set()
        self._shortages: dict[str, str] = {}

    def want(
        self, spec: RolloutClusterSpec, revisions: Mapping[str, str] | None = None, drain: Iterable[str] = ()
    ) -> None:
        """Change the pools. The spec's other settings stay as they were when the gateway started."""
        if spec.model != self._spec.model:
            raise InvalidRequestError(f"This fleet holds weights of {self._spec.model}: its model cannot change.")
        pools = spec.pools()
        self.pools = {pool.name: pool.model_copy(update={"replicas": 0}) if spec.suspend else pool for pool in pools}
        self._revisions = revisions
        self._drain_pods = set(drain)

    async def adopt(self) -> None:
        """Take over an earlier gateway's engines. Call it before status is served, or their pods would look empty."""
        for place in await self._cluster.places():
            self._occupy(place)

    async def run(self) -> None:
        while True:
            self._nodes = await self._cluster.nodes()
            self._reconcile()
            for router in self._routers.values():
                router.dispatch()
                router.rebalance()
            await asyncio.sleep(RECONCILE_S)

    async def close(self, stop_engines: bool) -> None:
        await asyncio.gather(*(slot.retire(0) if stop_engines else slot.leave() for slot in self.slots.values()))

    def router(self, pool: str) -> Router:
        if pool not in self.pools:
            raise InvalidRequestError(f"There is no pool {pool!r}. The pools are: {', '.join(self.pools)}.")
        return self._router(pool)

    def serving(self, pool: str = POLICY) -> list[EngineHandle]:
        return self.roster.serving(pool)

    def problem(self, pool: str = POLICY) -> str | None:
        """Why `pool` cannot sample now."""
        if not (self._router(pool).lanes or self.serving(pool)):
            return f"pool {pool} has no ready engine: {self._shortfall(pool) or 'it is scaled to zero'}"
        if pool == POLICY and not self.weights.loaded:
            return "the engines hold dummy weights until a first publish"
        return None

    def tick(self, pool: str) -> Tick:
        engines = self.serving(pool)
        version = min([self.weights.version, *(engine.version for engine in engines if engine.lane.rank)])
        capacity = sum(engine.lane.capacity for engine in engines)
        problem = self.problem(pool) or min(self._router(pool).holds, default=None)
        return Tick(version if pool == POLICY else 0, capacity, problem)

    async def drain_engine(self, name: str) -> None:
        await asyncio.shield(self.roster.slot(name).retire())

    async def drain_pod(self, pod: str) -> None:
        self._evicted_nodes |= {node.id for node in self._nodes if node.pod == pod}
        slots = [slot for slot in self.slots.values() if any(node.pod == pod for node in slot.place.nodes)]
        await asyncio.gather(*(asyncio.shield(slot.retire()) for slot in slots))

    def status(self) -> FleetStatus:
        engines = [slot.status() for slot in self.slots.values()]
        pools = [
            PoolStatus(
                name=name,
                model=pool.model,
                replicas=pool.replicas,
                ready=len(self.serving(name)),
                waiting=self._router(name).waiting,
                problem=self._shortfall(name),
            )
            for name, pool in self.pools.items()
        ]
        evicted = {node.pod for node in self._nodes if node.pod and node.id in self._evicted_nodes}
        drained = (self._drain_pods | evicted) - {pod for engine in engines for pod in engine.pods}
        problem = self.problem()
        return FleetStatus(
            version=self.weights.version,
            ready=problem is None,
            engines=sorted(engines, key=lambda engine: (engine.pool != POLICY, len(engine.name), engine.name)),
            pools=pools,
            drained=sorted(drained),
            problem=problem,
        )

    def _reconcile(self) -> None:
        alive = {node.id for node in self._nodes}
        self._evicted_nodes &= alive
        for name, slot in list(self.slots.items()):
            if slot.retirement and slot.retirement.done():
                del self.slots[name]
                slot.retirement.result()
            elif any(node.id not in alive for node in slot.place.nodes):
                slot.lose_node()
        cordoned = self._evicted_nodes | {node.id for node in self._nodes if node.pod in self._drain_pods}
        occupants = [Occupant(each.place, each.state == "ready", bool(each.retirement)) for each in self.slots.values()]
        changes = plan(list(self.pools.values()), self._revisions, self._nodes, occupants, cordoned)
        self._shortages = changes.shortages
        for name in changes.retire:
            self.slots[name].retire()
        for place in changes.add:
            self._occupy(place)

    def _occupy(self, place: Place) -> None:
        overrides: dict[str, object] = {}
        if place.pool == POLICY:
            overrides = {
                "policy": True,
                "model": self._spec.model,
                "model_revision": self.weights.revision,
                "lora_rank": self._spec.lora.max_rank if self._spec.lora else None,
                "on_weight_update": self._spec.rollout.on_weight_update,
            }

        async def admit(handle: EngineHandle) -> None:
            self.limits[place.pool] = handle.info.limits
            if place.pool == POLICY:
                await self.weights.admit(handle, handle.admit)
            else:
                handle.admit()

        duty = Duty(self._router(place.pool), admit, overrides, self._standby, self.meters)
        self.slots[place.name] = Slot(place, self._cluster, duty)

    def _router(self, pool: str) -> Router:
        if pool not in self._routers:
            self.meters.add_pool(pool)
            rollout = self._spec.rollout
            self._routers[pool] = Router(
                rollout.tokens_per_chunk,
                one_version=pool == POLICY and rollout.on_weight_update == "drain",
                may_sample=lambda: pool != POLICY or self.weights.loaded,
            )
        return self._routers[pool]

    def _shortfall(self, pool: str) -> str | None:
        """Why fewer of the pool's engines are ready than are wanted."""
        if pool not in self.pools:
            return "it was removed from the manifest"
        if len(self.serving(pool)) >= self.pools[pool].replicas:
            return None
        unready = [slot for slot in self.slots.values() if slot.place.pool == pool and slot.state != "ready"]
        if failed := next((slot for slot in unready if slot.reason), None):
            return f"{failed.place.name} failed: {failed.reason}"
        waiting = f"{unready[0].place.name} is {unready[0].state}" if unready else "waiting for a host to join"
        return self._shortages.get(pool, waiting)
