"""One engine's sleep. Its running samples wait inside vLLM, and its scheduler resumes only once the cache is back."""

import asyncio
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollfleet_runtime.engine.weights import EngineWeights


class Sleeper:
    """Each method does nothing to an engine that is there already."""

    def __init__(self, llm: Any, weights: EngineWeights | None) -> None:
        self._llm = llm
        self._weights = weights
        self._level = 0
        """How the weights sleep. 0: they are awake."""
        self._cache_asleep = False
        self._turn = asyncio.Lock()

    async def sleep(self, level: int) -> None:
        if self._level:
            return
        # vLLM can go to sleep only from fully awake.
        await self.wake()
        async with self._turn:
            self._level, self._cache_asleep = level, True
            if self._weights:
                await self._weights.release()
            await self._llm.sleep(level, mode="keep")

    async def wake_weights(self) -> None:
        """After level 2, a policy engine may be back at version 0."""
        async with self._turn:
            if not self._level:
                return
            await self._llm.wake_up(["weights"])
            if self._weights:
                await self._weights.restore(discarded=self._level == 2)
            elif self._level == 2:
                await self._llm.collective_rpc("reload_weights")
            self._level = 0

    async def start_afresh(self) -> None:
        """A sleep or a pause was asked of the last gateway, and ends with it."""
        await self.wake()
        await self._llm.resume_generation()

    async def wake(self) -> None:
        await self.wake_weights()
        async with self._turn:
            if self._cache_asleep:
                await self._llm.wake_up(["kv_cache"])
                self._cache_asleep = False
