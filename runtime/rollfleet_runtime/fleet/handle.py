"""A running engine as the gateway holds it: its samples, its heartbeat, and its part in weight updates."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from rollfleet_runtime.fleet.cluster import EngineLostError, Link, Process
from rollfleet_runtime.link.messages import HEARTBEAT_S, Broken, Cause, Usage
from rollfleet_runtime.link.settings import EngineInfo
from rollfleet_runtime.logs import about_engine
from rollfleet_runtime.rollouts.router import Router
from rollfleet_runtime.rollouts.work import Lane

Depth = Literal["awake", "weights awake", "asleep"]

log = logging.getLogger(__name__)

MISSED_HEARTBEATS = 10
_ABOUT_THE_ENGINE = frozenset({Broken, Usage})


class EngineHandle:
    """It takes samples while it is admitted, and neither updating, stalled, draining nor ended."""

    def __init__(
        self,
        name: str,
        process: Process,
        info: EngineInfo,
        link: Link,
        router: Router,
        drain_on_update: bool,
        on_usage: Callable[[Usage], None],
    ) -> None:
        self.name = name
        self.info = info
        self.version = 0
        self.update_path: str | None = None
        self.lane = Lane(info.max_num_seqs, link.send)
        self.admitted = False
        self.draining = False
        self.depth: Depth = "awake"
        self.usage = Usage()
        self.cause: Cause = "died"
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._process = process
        self._link = link
        self._router = router
        self._drain_on_update = drain_on_update
        self._on_usage = on_usage
        self._log = about_engine(log, name)
        self._updating = False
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
        self._updating = True
        self._router.close(self.lane)
        if self._drain_on_update:
            # Samples that vLLM has not started may as well start on the new version.
            self._router.drain(self.lane)
            await self._emptied()

    def end_update(self) -> None:
        self._updating = False
        self._reopen()

    async def drain(self) -> None:
        """Move what can move, and wait for the rest to finish."""
        self.draining = True
        self._router.drain(self.lane)
        await self._emptied()

    def fail(self, reason: str, cause: Cause = "update") -> None:
        if not self.ended.done():
            self.cause = cause
        self._end(reason, crash=reason)

    def stop(self) -> None:
        self._end("it was stopped", crash=None)

    async def unless_ended[T](self, work: Awaitable[T]) -> T:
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

    def _reopen(self) -> None:
        if self.serving and not self._updating and not self.usage.stalled:
            self._router.open(self.lane, self.version)

    def _note(self, usage: Usage) -> None:
        was_stalled, self.usage = self.usage.stalled, usage
        self._on_usage(usage)
        if usage.stalled:
            if not was_stalled:
                self._log.warning("%s has stalled, and takes no samples until its step ends", self.name)
            # Each time, since no other engine may have been open before.
            self._router.evacuate(self.lane)
        elif was_stalled:
            self._log.info("%s has finished its step", self.name)
            self._reopen()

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
                for report in [report for report in reports if type(report) in _ABOUT_THE_ENGINE]:
                    if isinstance(report, Usage):
                        self._note(report)
                    elif isinstance(report, Broken):
                        self._router.close(self.lane)
                        self._router.receive(self.lane, reports)
                        self.fail(report.reason, report.cause)
                        return
                self._router.receive(self.lane, reports)
        finally:
            self.fail("its process ended, or its connection broke", "died")

    async def _count_heartbeats(self) -> None:
        # Counting sleeps instead of reading a clock means that a stalled gateway blames no engine.
        while self._missed < MISSED_HEARTBEATS:
            await asyncio.sleep(HEARTBEAT_S)
            self._missed += 1
        silence = MISSED_HEARTBEATS * HEARTBEAT_S
        self.fail(f"it has been silent for {silence:g} s: its process or its node is frozen", "unreachable")
