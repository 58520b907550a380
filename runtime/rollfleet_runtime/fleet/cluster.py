"""What the fleet needs from the machines under it. `ray_cluster` provides it."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol, Self

import msgspec

from rollfleet.errors import UnavailableError
from rollfleet_runtime.link.messages import Order, Report
from rollfleet_runtime.link.settings import EngineInfo, EngineSettings


class EngineLostError(UnavailableError):
    """An engine did not start, or has died or hung."""


class Node(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    address: str
    cpus: float
    gpus: int = 0
    pool: str | None = None
    pod: str | None = None
    replica: str | None = None
    revision: str | None = None

    @property
    def name(self) -> str:
        return self.pod or self.address


class Place(msgspec.Struct, frozen=True, kw_only=True):
    """Where one engine runs, and with which settings. It outlives the engine's processes, and the gateway."""

    pool: str
    revision: str
    nodes: list[Node]
    settings: EngineSettings

    @property
    def name(self) -> str:
        return self.settings.name


class Link(Protocol):
    def send(self, message: Order) -> None: ...
    def frames(self) -> AsyncIterator[list[Report]]: ...
    def close(self) -> None: ...


class Process(Protocol):
    """One life of an engine, on all of its hosts. Its methods raise `EngineLostError`."""

    async def warm(self) -> None:
        """Do all that needs no device, so that `start` is quick."""

    async def start(self, settings: EngineSettings) -> EngineInfo:
        """Start the engine, or describe it if it already runs."""

    async def connect(self, info: EngineInfo) -> Link: ...

    async def call(self, method: str, *args: Any) -> Any: ...

    async def watch_followers(self) -> None:
        """Raises when a host other than the first fails. Returns at once if there is none."""

    async def kill(self, helper: Self | None = None) -> None:
        """Returns once its memory is free, or its node is out of reach. A warm `helper` beside it is quicker."""


class Cluster(Protocol):
    async def nodes(self) -> list[Node]:
        """Those alive."""

    async def places(self) -> list[Place]:
        """Those reserved by an earlier gateway."""

    async def reserve(self, place: Place) -> Sequence[Process]:
        """Hold the place's devices. Returns what an earlier gateway left there: an engine, then its standby."""

    async def launch(self, place: Place) -> Process: ...

    async def release(self, place: Place) -> None:
        """End all that runs in the place, and give up its devices."""
