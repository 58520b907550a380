"""What `GET /v1/status` reports, and what the operator asks of a gateway. Both travel as JSON."""

from typing import Any, Literal

import msgspec

EngineState = Literal["pending", "starting", "syncing", "ready", "draining", "failed"]

# Labels on Ray nodes. A node with a pool label holds one engine of that pool, or one host's share of one.
POOL_LABEL = "rollfleet.dev/pool"
POD_LABEL = "rollfleet.dev/pod"
REPLICA_LABEL = "rollfleet.dev/replica"


class EngineStatus(msgspec.Struct, kw_only=True):
    name: str
    pool: str
    state: EngineState
    version: int | None = None
    node: str | None = None
    pid: int | None = None
    pods: list[str] = []
    samples: int = 0
    restarts: int = 0
    update_path: str | None = None
    standby: bool = False
    """Whether a warm replacement is waiting beside it."""
    outdated: bool = False
    """Whether it runs settings that the manifest no longer has."""
    reason: str | None = None
    """Why it is pending, or why it last failed."""


class PoolStatus(msgspec.Struct, kw_only=True):
    name: str
    model: str
    replicas: int
    ready: int
    waiting: int
    """Samples that no engine holds yet."""
    problem: str | None = None
    """Why fewer engines are ready than are wanted."""


class PodStatus(msgspec.Struct, kw_only=True):
    """An engine pod that has joined the Ray cluster."""

    name: str
    pool: str
    state: Literal["idle", "busy", "draining", "drained", "broken"]
    """`idle` and `drained` pods hold no engine. A `broken` one has failed to start its engine several times."""
    engine: str | None = None


class FleetStatus(msgspec.Struct, kw_only=True):
    version: int
    ready: bool
    engines: list[EngineStatus]
    pools: list[PoolStatus]
    pods: list[PodStatus] = []
    problem: str | None = None
    """Why the policy pool cannot sample."""


class Wanted(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The body of `PUT /v1/control/wanted`."""

    spec: dict[str, Any]
    drain: list[str] = []
    """Pods to empty and keep empty."""
