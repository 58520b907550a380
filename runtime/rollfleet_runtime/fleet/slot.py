"""Keeps one engine alive in one place: start it, bring it to the current version, watch it, replace it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from rollfleet.errors import RollfleetError
from rollfleet.wire.status import EngineState, EngineStatus
from rollfleet_runtime.fleet.cluster import Cluster, EngineLostError, Place, Process
from rollfleet_runtime.fleet.handle import EngineHandle
from rollfleet_runtime.link.messages import Cause
from rollfleet_runtime.link.settings import EngineSettings
from rollfleet_runtime.logs import about_engine
from rollfleet_runtime.metrics.meters import Meters
from rollfleet_runtime.rollouts.router import Router

log = logging.getLogger(__name__)

DRAIN_S = 300.0
MAX_BACKOFF_S = 60.0
# An engine that served this long was not in a crash loop.
STABLE_S = 10.0


@dataclass(frozen=True)
class Duty:
    """What a pool asks of each of its engines."""

    router: Router
    admit: Callable[[EngineHandle], Awaitable[None]]
    overrides: dict[str, object]
    """Settings that follow the gateway's, whatever the place was made with."""
    standby: bool
    meters: Meters


class Slot:
    def __init__(self, place: Place, cluster: Cluster, duty: Duty) -> None:
        self.place = place
        self.handle: EngineHandle | None = None
        self.reason: str | None = None
        self._cluster = cluster
        self._duty = duty
        self._log = about_engine(log, place.name)
        self._note_usage = duty.meters.add_engine(place.pool, place.name)
        self._settings: EngineSettings = msgspec.structs.replace(place.settings, **duty.overrides)
        self._backing_off = False
        self._restarts = 0
        self._failed_starts = 0
        self._setbacks = 0
        self._served_since: float | None = None
        self._spares: list[Process] = []
        self._warming: asyncio.Task[None] | None = None
        self._standby_is_warm = False
        self._life = asyncio.create_task(self._live())
        self.retirement: asyncio.Task[None] | None = None

    @property
    def state(self) -> EngineState:
        if self.retirement:
            return "draining"
        if self.handle and not self.handle.ended.done():
            return "ready" if self.handle.admitted else "syncing"
        return "failed" if self._backing_off else "starting"

    def status(self) -> EngineStatus:
        handle = self.handle if self.handle and not self.handle.ended.done() else None
        return EngineStatus(
            name=self.place.name,
            pool=self.place.pool,
            state=self.state,
            version=handle.version if handle and handle.admitted else None,
            node=self.place.nodes[0].name,
            pid=handle.info.pid if handle else None,
            pods=[node.pod for node in self.place.nodes if node.pod],
            samples=len(handle.lane.running) if handle else 0,
            tokens_per_second=round(handle.usage.tokens / handle.usage.seconds, 1) if handle else 0,
            kv_cache_usage=handle.usage.kv_cache_usage if handle else 0,
            stalled=handle.usage.stalled if handle else False,
            restarts=self._restarts,
            update_path=handle.update_path if handle else None,
            standby=self._standby_is_warm,
            failures=self._failed_starts,
            reason=self.reason,
        )

    def retire(self, patience: float = DRAIN_S) -> asyncio.Task[None]:
        """Drain the engine for up to `patience` seconds, then stop it and free its place."""
        if self.handle and not patience:
            self.handle.stop()
        self.retirement = self.retirement or asyncio.create_task(self._retire(patience))
        return self.retirement

    def lose_node(self) -> None:
        if self.state == "ready":
            self._report_loss("node", "its node has left the cluster")
        self.retire(0)

    async def leave(self) -> None:
        """Let go of the engine and leave it running, for the next gateway."""
        tasks = [task for task in (self._life, self._warming) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _retire(self, patience: float) -> None:
        if self.handle:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.handle.drain(), patience)
        await self.leave()
        await self._cluster.release(self.place)
        self._log.info("%s has stopped", self.place.name)

    async def _live(self) -> None:
        self._log.info("%s is starting on %s", self.place.name, self.place.nodes[0].name)
        reserved = False
        while True:
            process = None
            try:
                if not reserved:
                    self._spares = list(await self._cluster.reserve(self.place))
                    reserved = True
                process = await self._next_process()
                await self._serve(process)
            except Exception as error:
                self._note_loss(error)
            if self.retirement:
                return
            if process:
                await process.kill(self._spares[0] if self._standby_is_warm else None)
            self._backing_off = self._setbacks > 1 or self._failed_starts > 0
            await asyncio.sleep(min(MAX_BACKOFF_S, 2.0 ** min(self._setbacks - 1, 16) - 1))
            self._backing_off = False
            self._restarts += 1

    async def _next_process(self) -> Process:
        if self._warming:
            self._warming.cancel()
        self._standby_is_warm = False
        return self._spares.pop(0) if self._spares else await self._cluster.launch(self.place)

    async def _serve(self, process: Process) -> None:
        """Ends only by raising."""
        info = await process.start(self._settings)
        link = await process.connect(info)
        drains = self._settings.on_weight_update == "drain"
        handle = EngineHandle(self.place.name, process, info, link, self._duty.router, drains, self._note_usage)
        self.handle = handle
        try:
            await handle.unless_ended(self._duty.admit(handle))
            self._served_since = asyncio.get_running_loop().time()
            self._failed_starts = 0
            self._log.info("%s is ready at version %d (pid %d)", self.place.name, handle.version, info.pid)
            if self._duty.standby:
                await self._add_standby()
            await handle.unless_ended(process.watch_followers())
            raise EngineLostError(await asyncio.shield(handle.ended))
        finally:
            handle.stop()

    async def _add_standby(self) -> None:
        with suppress(EngineLostError):
            self._spares = self._spares or [await self._cluster.launch(self.place)]
            self._warming = asyncio.create_task(self._warm_standby())

    async def _warm_standby(self) -> None:
        try:
            await self._spares[0].warm()
            self._standby_is_warm = True
        except EngineLostError as error:
            self._log.warning("%s has no standby: %s", self.place.name, error)
            await asyncio.shield(self._spares.pop(0).kill())

    def _note_loss(self, error: Exception) -> None:
        self.reason = str(error) or type(error).__name__
        since, self._served_since = self._served_since, None
        stable = since is not None and asyncio.get_running_loop().time() - since >= STABLE_S
        self._setbacks = 1 if stable else self._setbacks + 1
        self._failed_starts += since is None
        if not self.retirement:
            cause = self.handle.cause if self.handle and since is not None else "start"
            self._report_loss(cause, self.reason, unexpected=not isinstance(error, RollfleetError))

    def _report_loss(self, cause: Cause, reason: str, unexpected: bool = False) -> None:
        self._duty.meters.note_restart(self.place.pool, cause)
        what = "did not start" if cause == "start" else "is lost"
        fields = {"engine": self.place.name, "cause": cause}
        log.warning("%s %s: %s", self.place.name, what, reason, exc_info=unexpected, extra=fields)
