"""What `GET /v1/status` reports, and what the operator asks of a gateway. Both travel as JSON."""

from typing import Annotated, Any, Literal

import msgspec

EngineState = Literal["starting", "syncing", "ready", "draining", "failed"]

# Labels on Ray nodes. A node with a pool label holds one engine of that pool, or one host's share of one.
POOL_LABEL = "rollfleet.dev/pool"
POD_LABEL = "rollfleet.dev/pod"
REPLICA_LABEL = "rollfleet.dev/replica"
REVISION_LABEL = "rollfleet.dev/revision"
# Carries the operator's token, beside the clients' in Authorization.
OPERATOR_HEADER = "Rollfleet-Operator-Token"


class EngineStatus(msgspec.Struct, kw_only=True):
    name: str
    pool: str
    state: EngineState
    version: int | None = None
    node: str | None = None
    pid: int | None = None
    pods: list[str] = []
    samples: int = 0
    tokens_per_second: float = 0
    """Over the last second."""
    kv_cache_usage: float = 0
    stalled: bool = False
    """Whether its step is overdue. It takes no samples meanwhile."""
    restarts: int = 0
    update_path: str | None = None
    standby: bool = False
    """Whether a warm replacement is waiting beside it."""
    failures: int = 0
    """Failed starts in a row."""
    reason: str | None = None
    """Why it last failed."""


class PoolStatus(msgspec.Struct, kw_only=True):
    name: str
    model: str
    replicas: int
    ready: int
    waiting: int
    """Samples that no engine holds yet."""
    problem: str | None = None
    """Why fewer engines are ready than are wanted."""


class FleetStatus(msgspec.Struct, kw_only=True):
    version: int
    ready: bool
    engines: list[EngineStatus]
    pools: list[PoolStatus]
    drained: list[str] = []
    """Pods that were asked to drain, and now hold no engine."""
    problem: str | None = None
    """Why the policy pool cannot sample."""


class Wanted(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The body of `PUT /v1/fleet`, and the file that a gateway starts from."""

    spec: Annotated[dict[str, Any], msgspec.Meta(extra_json_schema={"$ref": "#/components/schemas/RolloutClusterSpec"})]
    revisions: dict[str, str] | None = None
    """With these, pods decide how many engines run: one on each whole replica that is labelled with its pool's
    revision. Without them, `replicas` decides."""
    drain: list[str] = []
    """Pods to empty and keep empty."""
