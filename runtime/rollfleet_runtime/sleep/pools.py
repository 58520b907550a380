"""Which pools sleep, and the work of bringing each engine there, one that joins later included.

A sleeping pool's router is held, so samples wait. An engine whose weights sleep takes no part in updates: it catches up
like a new engine when they wake, and before its scheduler resumes.
"""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rollfleet.errors import RollfleetError
from rollfleet.manifest import POLICY
from rollfleet_runtime.fleet.fleet import RECONCILE_S, Fleet
from rollfleet_runtime.fleet.handle import Depth, EngineHandle
from rollfleet_runtime.weights.service import WeightService

Tag = Literal["weights", "kv_cache"]

TAGS: frozenset[Tag] = frozenset({"weights", "kv_cache"})
_ASLEEP = "the pool is asleep, and waits for wake_up"
_CHANGE_S = 900.0


@dataclass(frozen=True)
class _Rest:
    level: int
    tags: frozenset[Tag] = TAGS

    @property
    def depth(self) -> Depth:
        return "asleep" if "weights" in self.tags else "weights awake"


class Sleep:
    def __init__(self, fleet: Fleet, weights: WeightService) -> None:
        self._fleet = fleet
        self._weights = weights
        self._resting: dict[str, _Rest] = {}
        self._turn = asyncio.Lock()

    def pools(self, pool: str | None) -> list[str]:
        if pool is None:
            return list(self._fleet.pools)
        self._fleet.router(pool)
        return [pool]

    def is_sleeping(self, pools: Sequence[str]) -> bool:
        return any(pool in self._resting for pool in pools)

    async def sleep(self, pools: Sequence[str], level: int) -> None:
        async with self._turn:
            for pool in pools:
                self._resting[pool] = _Rest(level)
                self._fleet.router(pool).hold(_ASLEEP)
            _raise_first(await self._settle(pools))

    async def wake(self, pools: Sequence[str], tags: Collection[Tag]) -> None:
        async with self._turn:
            resting = [pool for pool in pools if pool in self._resting]
            for pool in resting:
                rest = self._resting.pop(pool)
                if left := rest.tags.difference(tags):
                    self._resting[pool] = replace(rest, tags=left)
            failures = await self._settle(resting)
            for pool in set(resting) - self._resting.keys():
                self._fleet.router(pool).release(_ASLEEP)
            _raise_first(failures)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(RECONCILE_S)
            async with self._turn:
                await self._settle(list(self._resting))

    async def _settle(self, pools: Sequence[str]) -> list[str | None]:
        return await asyncio.gather(*(self._bring(pool, each) for pool in pools for each in self._fleet.serving(pool)))

    async def _bring(self, pool: str, engine: EngineHandle) -> str | None:
        """An engine that fails on the way is replaced. Returns why."""
        rest = self._resting.get(pool)
        wanted = rest.depth if rest else "awake"
        if (depth := engine.depth) == wanted:
            return None
        try:
            async with asyncio.timeout(_CHANGE_S):
                if rest and depth != "asleep":
                    await self._put_to_sleep(engine, rest.level)
                if wanted != "asleep" and engine.depth == "asleep":
                    await self._wake_weights(pool, engine)
                if wanted == "awake":
                    await self._wake(pool, engine)
        except Exception as error:
            reason = f"it could not {'wake' if depth == 'asleep' or not rest else 'sleep'}: {error!r}"
            engine.fail(reason, "sleep")
            return f"{engine.name} is being replaced, as {reason}"
        return None

    async def _put_to_sleep(self, engine: EngineHandle, level: int) -> None:
        engine.depth = "asleep"
        await self._weights.let_finish(engine)
        # Under `drain` this waits for its samples, which must not wake to another version.
        await engine.begin_update()
        await engine.call("call_sleep", "sleep", level)

    async def _wake_weights(self, pool: str, engine: EngineHandle) -> None:
        def current() -> None:
            engine.depth = "weights awake"
            engine.end_update()

        await engine.call("call_sleep", "wake_weights")
        if pool == POLICY:
            await self._weights.admit(engine, current)
        else:
            current()

    async def _wake(self, pool: str, engine: EngineHandle) -> None:
        await engine.call("call_sleep", "wake")
        if self._fleet.router(pool).holds - {_ASLEEP}:
            await engine.call("control", "pause", False)
        engine.depth = "awake"


def _raise_first(failures: list[str | None]) -> None:
    if failure := next(filter(None, failures), None):
        raise RollfleetError(failure)
