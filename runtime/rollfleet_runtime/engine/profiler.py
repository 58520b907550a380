"""A profile of an engine's next steps, as its actor takes it. `rank_profile` is the part in each rank."""

import asyncio
import time
from typing import Any

from rollfleet.errors import InvalidRequestError, RollfleetError

_POLL_S = 0.05


class Profiler:
    def __init__(self, core: Any) -> None:
        self.steps_seen = 0
        self._core = core
        self._turn = asyncio.Lock()

    async def trace(self, steps: int, seconds: float) -> list[bytes]:
        """Each rank's trace of the next `steps` steps, or of those that come within `seconds`."""
        if self._turn.locked():
            raise InvalidRequestError("This engine is already being profiled. Wait for that to end.")
        async with self._turn:
            await self._core.call_utility_async("start_rank_profiles", steps)
            # A step that was under way is not in the trace.
            first, deadline = self.steps_seen + 1, time.monotonic() + seconds
            while self.steps_seen < first + steps and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_S)
            traces: list[bytes] = await self._core.call_utility_async("stop_rank_profiles")
        if all(traces):
            return traces
        if self.steps_seen > first:
            raise RollfleetError("vLLM's profiler gave no trace. With VLLM_LOGGING_LEVEL=WARNING, the log says why.")
        raise InvalidRequestError(f"The engine was idle for {seconds:g} s. Profile it while it has samples to run.")
