"""Which pods leave, and when.

A replica leaves in three steps, each recorded in the cluster so that the operator may stop at any point: its pods are
annotated; the gateway drains them; they are named in `workersToDelete`. A group never shrinks below the replicas that
have not reached the last step, because KubeRay would then pick the surplus itself.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from rollfleet.manifest import PoolSpec
from rollfleet_operator import labels
from rollfleet_operator.decisions.causes import Cause
from rollfleet_operator.decisions.pods import Pod, Replica
from rollfleet_operator.objects import Fleet, Object
from rollfleet_operator.objects.fleet import GroupSize, group_name

# Longer than a pod's grace period: under `onWeightUpdate: drain`, samples may have to finish where they are.
_DRAIN_DEADLINE = timedelta(minutes=10)
_BEYOND_REPAIR = 3
_OVERDUE = timedelta(seconds=30)

_SCALED_DOWN = Cause("ScaledDown", "the pool was scaled down")
_SETTINGS_CHANGED = Cause("SettingsChanged", "its settings have changed")
_ENGINE_FAILING = Cause("EngineFailing", "its engine keeps failing while others serve")
_POOL_REMOVED = Cause("PoolRemoved", "its pool is gone")
NODE_LOST = Cause("NodeLost", "its node is silent")
FLEET_RESTARTED = Cause("FleetRestarted", "its image, head or token has changed")
REMOVAL_CAUSES = (_SCALED_DOWN, _SETTINGS_CHANGED, _ENGINE_FAILING, _POOL_REMOVED, NODE_LOST, FLEET_RESTARTED)


@dataclass(frozen=True)
class Retirement:
    replica: Replica
    why: Cause


def choose_retirements(fleet: Fleet, replicas: list[Replica], *, reported: bool) -> list[Retirement]:
    """`reported` is whether the gateway answered. If not, nothing is known about the engines."""
    chosen = [Retirement(replica, _POOL_REMOVED) for replica in strays(fleet, replicas) if replica.staying]
    for pool in fleet.pools:
        chosen += _retire_from_pool(pool, fleet.revisions[pool.name], members(pool, replicas), reported)
    return chosen


def _retire_from_pool(pool: PoolSpec, revision: str, replicas: list[Replica], reported: bool) -> list[Retirement]:
    def current(replica: Replica) -> bool:
        return replica.label(labels.REVISION) == revision

    def worth(replica: Replica) -> tuple[object, ...]:
        running = all(pod.running for pod in replica.pods)
        return replica.serving, not replica.failures, running, current(replica), -replica.pods[0].created.timestamp()

    def useless(replica: Replica) -> bool:
        return (
            (not replica.engine or replica.failures > 0) if reported else not all(pod.running for pod in replica.pods)
        )

    staying = sorted((replica for replica in replicas if replica.staying), key=worth)
    if surplus := staying[: max(len(staying) - pool.replicas, 0)]:
        return [Retirement(replica, _SCALED_DOWN) for replica in surplus]

    outdated = [replica for replica in staying if not current(replica)]
    settled = len(replicas) == pool.replicas and all(replica.staying and replica.serving for replica in replicas)
    # A new pod that never serves stops the roll, so a bad change costs one engine.
    replaced = outdated[:1] if settled else [replica for replica in outdated if useless(replica)]
    # If no pod like it serves, the fault is in the settings, and a new pod would only hide the cause.
    proven = any(replica.serving and current(replica) for replica in staying)
    broken = [replica for replica in staying if proven and current(replica) and replica.failures >= _BEYOND_REPAIR]
    return [
        *(Retirement(replica, _SETTINGS_CHANGED) for replica in replaced),
        *(Retirement(replica, _ENGINE_FAILING) for replica in broken),
    ]


def group_sizes(fleet: Fleet, replicas: list[Replica], drained: list[Replica]) -> dict[str, GroupSize]:
    sizes = {}
    for pool in fleet.pools:
        group = members(pool, replicas)
        # KubeRay counts a terminating pod unless it is named, and would delete a healthy one in its place.
        gone = [replica for replica in group if replica.terminating or replica in drained]
        names = tuple(sorted(name for replica in gone for name in replica.names))
        sizes[pool.name] = GroupSize(max(pool.replicas, len(group) - len(gone)), names)
    return sizes


def drained_replicas(replicas: list[Replica], now: datetime, *, may_hold_samples: bool) -> list[Replica]:
    """Samples run only while a gateway does, so with none running every leaving replica is free to go."""
    return [
        replica
        for replica in replicas
        if (since := replica.leaving_since)
        and (not may_hold_samples or replica.drained or now - since > _DRAIN_DEADLINE)
    ]


def members(pool: PoolSpec, replicas: list[Replica]) -> list[Replica]:
    return [replica for replica in replicas if replica.label(labels.RAY_GROUP) == group_name(pool)]


def strays(fleet: Fleet, replicas: list[Replica]) -> list[Replica]:
    """KubeRay leaves the pods of a removed group running."""
    groups = {group_name(pool) for pool in fleet.pools}
    return [replica for replica in replicas if replica.label(labels.RAY_GROUP) not in groups]


def of_another_epoch(fleet: Fleet, pods: list[Pod]) -> list[Pod]:
    ray_pods = [pod for pod in pods if pod.role != labels.GATEWAY and not pod.deadline]
    return [pod for pod in ray_pods if pod.label(labels.EPOCH) != fleet.epoch]


def outdated_gateways(gateway_set: Object, pods: list[Pod]) -> list[Pod]:
    status = gateway_set.get("status", {})
    if status.get("observedGeneration") != gateway_set["metadata"]["generation"]:
        return []
    gateways = [pod for pod in pods if pod.role == labels.GATEWAY and not pod.deadline]
    return [pod for pod in gateways if pod.label("controller-revision-hash") != status["updateRevision"]]


def outdated_receivers(fleet: Fleet, pods: list[Pod]) -> list[Pod]:
    """An NCCL receiver holds no samples, so there is nothing to drain."""
    revision = fleet.receiver and fleet.revision(fleet.receiver)
    receivers = [pod for pod in pods if pod.role == labels.RECEIVER and not pod.deadline]
    return [pod for pod in receivers if pod.label(labels.REVISION) != revision]


def stranded(pods: list[Pod], now: datetime) -> list[Pod]:
    """Terminating pods whose kubelet will never confirm it. Until they are gone, KubeRay heals nothing in the group."""

    def node_is_lost(pod: Pod) -> bool:
        evicted = pod.condition("DisruptionTarget").get("reason") == "DeletionByTaintManager"
        return evicted and not pod.holds("Ready")

    return [pod for pod in pods if pod.deadline and (node_is_lost(pod) or now > pod.deadline + _OVERDUE)]
