"""The Ray actor of one host of an engine. The gateway imports this module, so vLLM is imported only in `warm`."""

import asyncio
import importlib
import secrets
import socket
from typing import TYPE_CHECKING, Any

import ray

from rollfleet.errors import UnavailableError
from rollfleet.wire.failure import Failure
from rollfleet.wire.samples import Chat, Text
from rollfleet_runtime.engine import forking
from rollfleet_runtime.engine.causes import root_cause
from rollfleet_runtime.engine.environment import prepare_environment
from rollfleet_runtime.engine.processes import ProcessGroup, kill_group, lead_group, watch_for_stopped
from rollfleet_runtime.engine.releases import warn_if_untested
from rollfleet_runtime.imports import lasting_imports
from rollfleet_runtime.link.settings import EngineInfo, EngineSettings, Rendezvous
from rollfleet_runtime.logs import configure_engine_logging
from rollfleet_runtime.sleep.engine import Sleeper

if TYPE_CHECKING:
    from rollfleet_runtime.engine.engine import Engine
    from rollfleet_runtime.engine.follower import Follower

_CONTROLS = "rollfleet_runtime.compat.controls"


class EngineActor:
    """Every method may be called again by a later gateway."""

    _engine: Engine
    _follower: Follower
    _sleeper: Sleeper | None = None

    def __init__(self, settings: EngineSettings, gpus: list[str]) -> None:
        self._name = settings.name
        self._address = ray.util.get_node_ip_address()
        prepare_environment(settings, gpus, self._address)
        configure_engine_logging()
        self._group = lead_group()
        forking.start_server()
        self._settings: EngineSettings | None = None
        self._warming: asyncio.Task[None] | None = None
        self._starting: asyncio.Task[EngineInfo | None] | None = None

    def __repr__(self) -> str:
        """Ray labels all that this actor's processes print with it."""
        return getattr(self, "_name", "engine")

    async def identify(self) -> ProcessGroup:
        return self._group

    async def kill_group(self, group: ProcessGroup) -> None:
        await asyncio.to_thread(kill_group, group)

    async def warm(self) -> None:
        self._warming = self._warming or asyncio.create_task(asyncio.to_thread(_import_everything))
        await asyncio.shield(self._warming)

    async def rendezvous(self) -> Rendezvous:
        with socket.create_server((self._address, 0), family=socket.getaddrinfo(self._address, 0)[0][0]) as probe:
            # Engines with one seed would draw the same samples.
            return Rendezvous(self._address, probe.getsockname()[1], secrets.randbits(31))

    async def start(self, settings: EngineSettings, meeting: Rendezvous, host_index: int) -> EngineInfo | None:
        if self._starting is None:
            self._settings = settings
            self._starting = asyncio.create_task(self._start(settings, meeting, host_index))
        elif settings != self._settings:
            raise UnavailableError("it was started with other settings")
        elif self._sleeper:
            await self._sleeper.start_afresh()
        await watch_for_stopped(self._starting)
        return self._starting.result()

    async def watch(self) -> None:
        await self._follower.watch()

    async def render(self, prompts: list[Text | Chat]) -> list[bytes | Failure]:
        return await self._engine.prompts.render_all(prompts)

    async def call_weights(self, method: str, *args: Any) -> Any:
        return await getattr(self._engine.weights, method)(*args)

    async def call_sleep(self, method: str, *args: Any) -> None:
        with self._engine.long_task():
            await getattr(self._sleeper, method)(*args)

    async def profile(self, steps: int, seconds: float) -> list[bytes]:
        with self._engine.long_task():
            return await self._engine.profiler.trace(steps, seconds)

    async def control(self, method: str, *args: Any) -> Any:
        return await getattr(importlib.import_module(_CONTROLS), method)(self._engine.llm, *args)

    async def _start(self, settings: EngineSettings, meeting: Rendezvous, host_index: int) -> EngineInfo | None:
        if not host_index:
            warn_if_untested(settings.device)
        await self.warm()
        from rollfleet_runtime.engine.engine import Engine
        from rollfleet_runtime.engine.follower import Follower

        with root_cause():
            if host_index:
                self._follower = await asyncio.to_thread(Follower, settings, meeting, host_index)
                return None
            self._engine = await Engine.start(settings, meeting)
        self._sleeper = Sleeper(self._engine.llm, self._engine.weights)
        return await self._engine.listen(self._address)


def _import_everything() -> None:
    with lasting_imports():
        importlib.import_module("rollfleet_runtime.engine.engine")
    forking.use_server()
