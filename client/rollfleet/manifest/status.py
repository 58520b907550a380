"""What the operator reports about a RolloutCluster."""

from typing import Literal

from pydantic import ConfigDict

from rollfleet.manifest.rules import Section


class _Reported(Section):
    # A newer operator may have written fields that this one does not know.
    model_config = ConfigDict(extra="ignore")


class Condition(_Reported):
    type: str
    """Ready: every engine that the spec asks for is serving with its settings. Available: the policy can sample.
    Stalled: something must be fixed."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in full."""
    observed_generation: int
    """The generation of the spec that this describes."""
    last_transition_time: str
    """When `status` last changed."""


class PoolStatus(_Reported):
    name: str
    """The pool's name."""
    replicas: int
    """Engines that have pods."""
    ready_replicas: int
    """Engines that are serving."""
    updated_replicas: int
    """Engines whose pods have the current settings."""


class RolloutClusterStatus(_Reported):
    """What the operator last saw."""

    observed_generation: int | None = None
    """The generation of the spec that the operator last acted on."""
    url: str | None = None
    """The fleet's URL inside the Kubernetes cluster."""
    version: int | None = None
    """The latest published version; the manifest's model is 0. Unset until the fleet has served."""
    replicas: int = 0
    """Policy engines that have pods."""
    ready_replicas: int = 0
    """Policy engines that are serving."""
    selector: str | None = None
    """The label selector of the policy's pods, for a HorizontalPodAutoscaler."""
    pools: list[PoolStatus] = []
    """Each pool's engines."""
    default_images: dict[str, str] = {}
    """The image for each device where the spec names none, fixed when the fleet was created."""
    conditions: list[Condition] = []
    """Ready, Available and Stalled."""
