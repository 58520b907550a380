"""A RolloutCluster's status. It depends on the clock only through transitions, so a settled fleet's never changes."""

from datetime import datetime
from typing import Literal

from rollfleet.manifest import PoolSpec
from rollfleet.manifest.status import Condition, PoolStatus, RolloutClusterStatus
from rollfleet.wire.status import FleetStatus
from rollfleet_operator import labels
from rollfleet_operator.decisions.causes import Cause
from rollfleet_operator.decisions.pods import Replica
from rollfleet_operator.decisions.retirement import members
from rollfleet_operator.objects import Fleet

Truth = Literal["True", "False", "Unknown"]

_PAUSED = Cause("Paused", f"The annotation {labels.PAUSED} stops the operator from changing or checking the fleet.")
_SUSPENDED = Cause("Suspended", "The fleet has no pods. Its weights are kept.")


def observed_status(
    fleet: Fleet,
    replicas: list[Replica],
    report: FleetStatus | None,
    *,
    stalled: Cause | None,
    waiting: Cause,
    now: datetime,
) -> RolloutClusterStatus:
    """`stalled` is a fault to be fixed; `waiting` says why there is no report."""
    previous = fleet.cluster.status
    pools = [_pool_status(fleet, pool, members(pool, replicas)) for pool in fleet.pools]
    unready = _SUSPENDED if fleet.spec.suspend else _progress(fleet, pools, replicas) if report else waiting
    available = bool(report and report.ready) and not fleet.spec.suspend
    summary = stalled or unready or _settled(fleet)
    served = report and (report.ready or report.version or previous.version is not None)
    status = RolloutClusterStatus(
        observed_generation=fleet.cluster.metadata.generation,
        url=fleet.url,
        version=report.version if report and served else previous.version,
        replicas=pools[0].replicas,
        ready_replicas=pools[0].ready_replicas,
        selector=",".join(f"{key}={value}" for key, value in fleet.selector(labels.ENGINE, pools[0].name).items()),
        pools=pools,
        default_images=fleet.default_images,
        conditions=previous.conditions,
    )
    unavailable = Cause("CannotSample", report.problem or summary.message) if report else summary
    verdicts: dict[str, tuple[Truth, Cause]] = {
        "Ready": ("False" if stalled or unready else "True", summary),
        "Available": ("True", Cause("Serving", "The policy can sample.")) if available else ("False", unavailable),
        "Stalled": ("True", stalled) if stalled else ("False", Cause("NoFault", "Nothing needs fixing.")),
    }
    return with_conditions(status, verdicts, fleet.cluster.metadata.generation or 0, now)


def paused_status(fleet: Fleet, now: datetime) -> RolloutClusterStatus:
    verdicts: dict[str, tuple[Truth, Cause]] = dict.fromkeys(("Ready", "Available", "Stalled"), ("Unknown", _PAUSED))
    return with_conditions(fleet.cluster.status, verdicts, fleet.cluster.metadata.generation or 0, now)


def invalid_status(previous: RolloutClusterStatus, generation: int, why: str, now: datetime) -> RolloutClusterStatus:
    cause = Cause("InvalidSpec", why)
    status = previous.model_copy(update={"observed_generation": generation})
    verdicts: dict[str, tuple[Truth, Cause]] = {
        "Ready": ("False", cause),
        "Available": ("Unknown", cause),
        "Stalled": ("True", cause),
    }
    return with_conditions(status, verdicts, generation, now)


def with_conditions(
    status: RolloutClusterStatus, verdicts: dict[str, tuple[Truth, Cause]], generation: int, now: datetime
) -> RolloutClusterStatus:
    since = {(condition.type, condition.status): condition.last_transition_time for condition in status.conditions}
    conditions = [
        Condition(
            type=kind,
            status=truth,
            reason=cause.reason,
            message=cause.message,
            observed_generation=generation,
            last_transition_time=since.get((kind, truth), timestamp(now)),
        )
        for kind, (truth, cause) in verdicts.items()
    ]
    return status.model_copy(update={"conditions": conditions})


def timestamp(time: datetime) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ")


def _pool_status(fleet: Fleet, pool: PoolSpec, group: list[Replica]) -> PoolStatus:
    living = [replica for replica in group if not replica.terminating]
    current = [replica for replica in living if replica.label(labels.REVISION) == fleet.revisions[pool.name]]
    return PoolStatus(
        name=pool.name,
        replicas=len(living),
        ready_replicas=sum(replica.serving for replica in living),
        updated_replicas=len(current),
    )


def _progress(fleet: Fleet, statuses: list[PoolStatus], replicas: list[Replica]) -> Cause | None:
    for pool, status in zip(fleet.pools, statuses, strict=True):
        engines = f"of {pool.replicas} engines of pool {pool.name}"
        if status.replicas > pool.replicas:
            return Cause("ScalingDown", f"Pool {pool.name} is draining from {status.replicas} to {pool.replicas}.")
        if status.updated_replicas < status.replicas:
            return Cause("Updating", f"{status.updated_replicas} {engines} have the new settings.")
        if status.ready_replicas < pool.replicas:
            return Cause("Starting", f"{status.ready_replicas} {engines} are ready.")
    if any(replica.leaving_since and not replica.terminating for replica in replicas):
        return Cause("Updating", "Pods are being drained.")
    return None


def _settled(fleet: Fleet) -> Cause:
    if fleet.spec.replicas == 0:
        return Cause("ScaledToZero", "The policy has no engines. Samples wait until it is scaled up.")
    return Cause("Serving", "Every engine is serving.")
