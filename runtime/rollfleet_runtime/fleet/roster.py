"""The engines that there are. The fleet writes it, and the weight service reads it."""

from rollfleet.errors import NotFoundError
from rollfleet.manifest import POLICY
from rollfleet_runtime.fleet.handle import EngineHandle
from rollfleet_runtime.fleet.slot import Slot


class Roster:
    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}

    def slot(self, name: str) -> Slot:
        if name not in self.slots:
            raise NotFoundError(f"There is no engine {name!r}. The engines are: {', '.join(self.slots) or 'none'}.")
        return self.slots[name]

    def running(self, pool: str | None = POLICY) -> list[EngineHandle]:
        """Those that may hold samples, draining ones too. With `pool` None, those of every pool."""
        handles = (slot.handle for slot in self.slots.values() if pool in (None, slot.place.pool))
        return [handle for handle in handles if handle and handle.admitted and not handle.ended.done()]

    def serving(self, pool: str = POLICY) -> list[EngineHandle]:
        return [engine for engine in self.running(pool) if not engine.draining]

    def awake(self) -> list[EngineHandle]:
        """The policy engines that take part in updates."""
        return [engine for engine in self.serving() if engine.depth != "asleep"]

    def asleep(self) -> list[EngineHandle]:
        return [engine for engine in self.serving() if engine.depth == "asleep"]
