"""A fleet's pods, and the replicas that they form: the pods that hold one engine."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from rollfleet.wire.status import EngineStatus, FleetStatus
from rollfleet_operator import labels
from rollfleet_operator.objects import Object


@dataclass(frozen=True)
class Pod:
    body: Object

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def role(self) -> str:
        return self.label(labels.ROLE)

    @property
    def status(self) -> Object:
        return dict(self.body.get("status", {}))

    @property
    def created(self) -> datetime:
        return datetime.fromisoformat(self.body["metadata"]["creationTimestamp"])

    @property
    def deadline(self) -> datetime | None:
        """When the grace period of a terminating pod ends."""
        return _time(self.body["metadata"].get("deletionTimestamp"))

    @property
    def leaving_since(self) -> datetime | None:
        return _time(self.annotation(labels.LEAVING))

    @property
    def running(self) -> bool:
        """Whether its own container is up and past its startup probe."""
        containers = self.status.get("containerStatuses", [])
        return any(container["name"] == self.role and container.get("started") for container in containers)

    def label(self, key: str) -> str:
        return str(self.body["metadata"].get("labels", {}).get(key, ""))

    def annotation(self, key: str) -> str:
        return str(self.body["metadata"].get("annotations", {}).get(key, ""))

    def condition(self, kind: str) -> Object:
        return find_condition(self.body, kind)

    def holds(self, kind: str) -> bool:
        return self.condition(kind).get("status") == "True"


@dataclass(frozen=True)
class Replica:
    pods: tuple[Pod, ...]
    engine: EngineStatus | None = None
    drained: bool = False

    @property
    def names(self) -> list[str]:
        return [pod.name for pod in self.pods]

    @property
    def terminating(self) -> bool:
        return any(pod.deadline for pod in self.pods)

    @property
    def leaving_since(self) -> datetime | None:
        return min((pod.leaving_since for pod in self.pods if pod.leaving_since), default=None)

    @property
    def staying(self) -> bool:
        return not (self.terminating or self.leaving_since)

    @property
    def serving(self) -> bool:
        return self.engine is not None and self.engine.state == "ready" and not self.terminating

    @property
    def failures(self) -> int:
        return self.engine.failures if self.engine else 0

    def label(self, key: str) -> str:
        return self.pods[0].label(key)


def replicas_of(pods: list[Pod], report: FleetStatus | None) -> list[Replica]:
    drained = set(report.drained if report else [])
    engines = {name: engine for engine in report.engines for name in engine.pods} if report else {}
    groups = defaultdict(list)
    for pod in pods:
        if pod.role == labels.ENGINE:
            groups[pod.label(labels.RAY_REPLICA) or pod.name].append(pod)
    return [
        Replica(
            tuple(group),
            next((engines[pod.name] for pod in group if pod.name in engines), None),
            all(pod.name in drained for pod in group),
        )
        for group in groups.values()
    ]


def find_condition(body: Object, kind: str) -> Object:
    return next((found for found in body.get("status", {}).get("conditions", []) if found["type"] == kind), {})


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
