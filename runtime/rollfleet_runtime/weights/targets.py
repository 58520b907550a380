"""What the weight path needs from an engine, and what an engine tells it."""

from typing import Any, Literal, Protocol

import msgspec

from rollfleet.wire.weights import Catalog

UpdatePath = Literal["patch", "reload"]


class WeightTarget(Protocol):
    @property
    def name(self) -> str: ...

    version: int
    update_path: str | None

    async def call_weights(self, method: str, *args: Any) -> Any:
        """Calls a method of the engine's `EngineWeights`. Raises if the engine is gone."""

    async def begin_update(self) -> None:
        """Stops routing to the engine before its first await. Under `drain`, waits for its samples to finish."""

    def end_update(self) -> None: ...

    def fail(self, reason: str) -> None: ...


class Description(msgspec.Struct):
    """The model that an engine loaded."""

    catalog: Catalog
    revision: str | None


class Holding(msgspec.Struct):
    """The weights that an engine holds."""

    version: int
    digests: list[int] | None
    """None for dummy weights."""
    path: UpdatePath
