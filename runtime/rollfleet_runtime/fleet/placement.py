"""Which engines to add and which to retire: a pure function of what is wanted and what there is."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import count

import msgspec

from rollfleet.manifest import PoolSpec
from rollfleet_runtime.fleet.cluster import Node, Place
from rollfleet_runtime.link.settings import Device, EngineSettings


@dataclass(frozen=True)
class Occupant:
    place: Place
    ready: bool
    retiring: bool


@dataclass
class Changes:
    add: list[Place] = field(default_factory=list)
    retire: list[str] = field(default_factory=list)
    shortages: dict[str, str] = field(default_factory=dict)
    """For each pool that lacks room, why."""


def plan(
    pools: Sequence[PoolSpec],
    revisions: Mapping[str, str] | None,
    nodes: Sequence[Node],
    occupants: Sequence[Occupant],
    cordoned: Set[str],
) -> Changes:
    """With `revisions`, each whole replica of pods gets an engine. Without, each pool gets `replicas` of them."""
    changes = Changes()
    staying: dict[str, list[Occupant]] = defaultdict(list)
    for occupant in occupants:
        if occupant.retiring:
            continue
        place = occupant.place
        if any(node.id in cordoned for node in place.nodes) or all(pool.name != place.pool for pool in pools):
            changes.retire.append(place.name)
        else:
            staying[place.pool].append(occupant)
    room = _Room(pools, [node for node in nodes if node.id not in cordoned], [each.place for each in occupants])
    for pool in pools:
        if revisions is None:
            _fit_count(pool, staying[pool.name], room, changes)
        else:
            revision = revisions.get(pool.name, "")
            changes.add += [room.take(pool, hosts, revision) for hosts in room.whole_replicas(pool, revision)]
    return changes


def _fit_count(pool: PoolSpec, staying: list[Occupant], room: _Room, changes: Changes) -> None:
    revision = _revision(pool)
    best_first = sorted(staying, key=lambda each: (not each.ready, each.place.revision != revision))
    kept = best_first[: pool.replicas]
    changes.retire += [each.place.name for each in best_first[pool.replicas :]]
    outdated = [each for each in kept if each.place.revision != revision]
    # One at a time, so that bad settings never take the whole pool down.
    rolling = outdated[:1] if len(kept) == pool.replicas and all(each.ready for each in kept) else []
    changes.retire += [each.place.name for each in outdated if not each.ready or each in rolling]
    for placed in range(len(kept), pool.replicas):
        if hosts := room.free_hosts(pool):
            changes.add.append(room.take(pool, hosts, revision))
        else:
            changes.shortages[pool.name] = room.describe_shortage(pool, placed)
            break


def _revision(pool: PoolSpec) -> str:
    settings = msgspec.json.encode(pool.model_dump(mode="json", exclude={"replicas"}), order="sorted")
    return hashlib.sha256(settings).hexdigest()[:12]


class _Room:
    """What is free on each node."""

    def __init__(self, pools: Sequence[PoolSpec], nodes: list[Node], places: list[Place]) -> None:
        self._pools = pools
        self._nodes = nodes
        self._names: set[str] = set()
        self._engines: Counter[str] = Counter()
        self._gpus: Counter[str] = Counter()
        for place in places:
            self._occupy(place)

    def whole_replicas(self, pool: PoolSpec, revision: str) -> Iterator[list[Node]]:
        replicas: dict[str, list[Node]] = defaultdict(list)
        for node in self._nodes:
            if node.pool == pool.name and node.revision == revision and not self._engines[node.id]:
                replicas[(node.replica if pool.hosts_per_engine > 1 else None) or node.id].append(node)
        return (hosts for hosts in replicas.values() if len(hosts) == pool.hosts_per_engine)

    def free_hosts(self, pool: PoolSpec) -> list[Node] | None:
        usable = [node for node in self._nodes if node.pool in (None, pool.name) and node.cpus]
        if self._device(pool) == "gpu":
            # The tightest fit keeps whole hosts free for wider engines.
            hosts = sorted((node for node in usable if self._free(node) >= pool.ranks_per_host), key=self._free)
        else:
            hosts = sorted(usable, key=lambda node: self._engines[node.id])
        return hosts[: pool.hosts_per_engine] if len(hosts) >= pool.hosts_per_engine else None

    def describe_shortage(self, pool: PoolSpec, placed: int) -> str:
        fit = f"only {placed} of {pool.replicas} engines fit"
        if self._device(pool) == "cpu":
            return f"too few hosts: {fit}, as each needs {pool.hosts_per_engine}"
        most = max(map(self._free, self._nodes), default=0)
        need = f"{pool.ranks_per_host} on each of {pool.hosts_per_engine} host(s)"
        return f"too few GPUs: {fit}, as each needs {need}, and the most free on a host is {most}"

    def take(self, pool: PoolSpec, hosts: list[Node], revision: str) -> Place:
        ranks = pool.ranks_per_host if hosts[0].pod else sum(each.replicas * each.ranks for each in self._pools)
        settings = EngineSettings(
            name=next(name for index in count() if (name := f"{pool.name}-{index}") not in self._names),
            model=pool.model,
            device=self._device(pool),
            tensor_parallel_size=pool.tensor_parallel_size,
            pipeline_parallel_size=pool.pipeline_parallel_size,
            hosts=pool.hosts_per_engine,
            cpu_threads=max(1, int(hosts[0].cpus) // ranks),
            engine_args=dict(pool.engine_args),
        )
        place = Place(pool=pool.name, revision=revision, nodes=hosts, settings=settings)
        self._occupy(place)
        return place

    def _occupy(self, place: Place) -> None:
        self._names.add(place.name)
        for node in place.nodes:
            self._engines[node.id] += 1
            self._gpus[node.id] += place.settings.ranks_per_host if place.settings.device == "gpu" else 0

    def _free(self, node: Node) -> int:
        return node.gpus - self._gpus[node.id]

    def _device(self, pool: PoolSpec) -> Device:
        return pool.device or ("gpu" if any(node.gpus for node in self._nodes) else "cpu")
