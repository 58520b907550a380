"""A running engine as the gateway holds it: its samples, its heartbeat, and its part in weight updates."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from rollfleet_runtime.fleet.cluster import EngineLostError, Link, Process
from rollfleet_runtime.link.messages import HEARTBEAT_S, Broken
from rollfleet_runtime.link.settings import EngineInfo
from rollfleet_runtime.rollouts.router import Router
from rollfleet_runtime.rollouts.work import Lane

T = TypeVar("T")

MISSED_HEARTBEATS = 10


class EngineHandle:
    """It takes samples while it is admitted, and neither updating, draining nor ended."""

    def __init__(
        self, name: str, process: Process, info: EngineInfo, link: Link, router: Router, drain_on_update: bool
    ) -> None:
        self.name = name
        self.info = info
        self.version = 0
        self.update_path: str | None = None
        self.lane = Lane(info.max_num_seqs, link.send)
        self.admitted = False
        self.draining = False
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._process = process
        self._link = link
        self._router = router
        self._drain_on_update = drain_on_update
        self._missed = 0
        self._heard = asyncio.Event()
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._count_heartbeats())]

    @property
    def serving(self) -> bool:
        return self.admitted and not self.draining and not self.ended.done()

    def admit(self) -> None:
        self.admitted = True
        self.end_update()

    async def call(self, method: str, *args: Any) -> Any:
        return await self.unless_ended(self._process.call(method, *args))

    async def call_weights(self, method: str, *args: Any) -> Any:
        return await self.call("call_weights", method, *args)

    async def begin_update(self) -> None:
        self._router.close(self.lane)
        if self._drain_on_update:
            # Samples that vLLM has not started may as well start on the new version.
            self._router.drain(self.lane)
            await self._emptied()

    def end_update(self) -> None:
        if self.serving:
            self._router.open(self.lane, self.version)

    async def drain(self) -> None:
        """Move what can move, and wait for the rest to finish."""
        self.draining = True
        self._router.drain(self.lane)
        await self._emptied()

    def fail(self, reason: str) -> None:
        self._end(reason, crash=reason)

    def stop(self) -> None:
        self._end("it was stopped", crash=None)

    async def unless_ended(self, work: Awaitable[T]) -> T:
        """A call to a frozen engine would never return by itself."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self.ended]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
        finally:
            task.cancel()
        raise EngineLostError(self.ended.result())

    def _end(self, reason: str, crash: str | None) -> None:
        if self.ended.done():
            return
        self.ended.set_result(reason)
        self._router.lose(self.lane, crash)
        self._link.close()
        self._heard.set()
        for task in self._tasks:
            task.cancel()

    async def _emptied(self) -> None:
        while self.lane.running:
            self._heard.clear()
            await self._heard.wait()

    async def _read(self) -> None:
        try:
            async for reports in self._link.frames():
                self._missed = 0
                self._heard.set()
                if broken := [report for report in reports if isinstance(report, Broken)]:
                    self._router.close(self.lane)
                    self._router.receive(self.lane, reports)
                    self.fail(broken[0].reason)
                    return
                self._router.receive(self.lane, reports)
        finally:
            self.fail("its process ended, or its connection broke")

    async def _count_heartbeats(self) -> None:
        # Counting sleeps instead of reading a clock means that a stalled gateway blames no engine.
        while self._missed < MISSED_HEARTBEATS:
            await asyncio.sleep(HEARTBEAT_S)
            self._missed += 1
        self.fail(f"it has been silent for {MISSED_HEARTBEATS * HEARTBEAT_S:g} s: its process or its node is frozen")
