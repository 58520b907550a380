"""The work that the gateway holds for all of its clients, and the back-pressure that bounds it."""

import asyncio
from collections import deque

from rollfleet.wire.limits import MAX_QUEUED_PROMPT_BYTES, MAX_QUEUED_SAMPLES


class Backlog:
    def __init__(self, max_samples: int = MAX_QUEUED_SAMPLES, max_bytes: int = MAX_QUEUED_PROMPT_BYTES) -> None:
        self.samples = 0
        self._bytes = 0
        self._max_samples = max_samples
        self._max_bytes = max_bytes
        self._waiters: deque[asyncio.Future[None]] = deque()

    @property
    def full(self) -> bool:
        return self.samples >= self._max_samples or self._bytes >= self._max_bytes

    async def room(self) -> None:
        while self.full:
            self._waiters.append(asyncio.get_running_loop().create_future())
            await self._waiters[-1]

    def add(self, samples: int, size: int) -> None:
        self.samples += samples
        self._bytes += size

    def remove(self, samples: int, size: int) -> None:
        self.add(-samples, -size)
        while self._waiters and not self.full:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)
