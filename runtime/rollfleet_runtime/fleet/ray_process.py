"""One life of an engine: a Ray actor on each of its hosts. The first leads, and the others only hold ranks."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollfleet.errors import RollfleetError
from rollfleet_runtime.engine.processes import ProcessGroup, kill_group
from rollfleet_runtime.fleet.cluster import EngineLostError
from rollfleet_runtime.link import connection
from rollfleet_runtime.link.settings import EngineInfo, EngineSettings

# Long enough to download a large model. A starting engine that stops answering is found much sooner.
START_S = 3600.0
_ANSWER_S = 60.0
_KILL_S = 30.0
_HELPER_S = 5.0

_kill_group = ray.remote(num_cpus=0)(kill_group)


@contextmanager
def ray_errors() -> Iterator[None]:
    """Raise our own errors as the actor raised them, and all others as the loss of the engine."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, RollfleetError):
            raise error.cause from None
        raise EngineLostError(f"{type(error.cause).__name__}: {error.cause}") from error
    except RayActorError as error:
        raise EngineLostError(f"its process ended: {str(error).strip().splitlines()[-1]}") from None
    except (RayError, OSError) as error:
        raise EngineLostError(str(error) or type(error).__name__) from error


@dataclass
class Host:
    actor: Any
    node_id: str
    group: ProcessGroup | None = None


class RayProcess:
    def __init__(self, hosts: list[Host]) -> None:
        self._hosts = hosts
        self._leader = hosts[0].actor

    async def warm(self) -> None:
        await self._while_answering(asyncio.gather(*(host.actor.warm.remote() for host in self._hosts)))

    async def start(self, settings: EngineSettings) -> EngineInfo:
        if len(self._hosts) != settings.hosts:
            raise EngineLostError("one of its hosts is gone")

        async def on_every_host() -> EngineInfo:
            meeting = await self._leader.rendezvous.remote()
            starts = (host.actor.start.remote(settings, meeting, index) for index, host in enumerate(self._hosts))
            info: EngineInfo = (await asyncio.gather(*starts))[0]
            return info

        return await self._while_answering(on_every_host())

    async def connect(self, info: EngineInfo) -> connection.ToEngine:
        with ray_errors():
            return await connection.connect(info)

    async def call(self, method: str, *args: Any) -> Any:
        with ray_errors():
            return await getattr(self._leader, method).remote(*args)

    async def watch_followers(self) -> None:
        """Raises when a host other than the leader loses its ranks, which the leader's vLLM does not notice."""
        with ray_errors():
            await asyncio.gather(*(host.actor.watch.remote() for host in self._hosts[1:]))

    async def kill(self, helper: Self | None = None) -> None:
        helpers = {host.node_id: host.actor for host in helper._hosts} if helper else {}
        await asyncio.gather(*(_kill(host, helpers.get(host.node_id)) for host in self._hosts))

    async def _while_answering[T](self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        deadline = asyncio.get_running_loop().time() + START_S
        try:
            with ray_errors():
                while asyncio.get_running_loop().time() < deadline:
                    await asyncio.gather(*(_identify(host, _ANSWER_S) for host in self._hosts))
                    if (await asyncio.wait([task], timeout=5))[0]:
                        return task.result()
            raise EngineLostError(f"it did not start within {START_S:g} s")
        finally:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())


async def _identify(host: Host, timeout: float) -> ProcessGroup:
    try:
        group: ProcessGroup = await asyncio.wait_for(host.actor.identify.remote(), timeout)
    except TimeoutError:
        raise EngineLostError(f"its actor did not answer for {timeout:g} s") from None
    host.group = group
    return group


async def _kill(host: Host, helper: Any) -> None:
    # A frozen actor ignores `ray.kill`, and that call does not wait for the GPU's memory to be freed.
    with suppress(EngineLostError), ray_errors():
        group = host.group or await _identify(host, 5)
        if not (helper and await _killed_by(helper, group)):
            on_node = NodeAffinitySchedulingStrategy(host.node_id, soft=False)
            await asyncio.wait_for(_kill_group.options(scheduling_strategy=on_node).remote(group), _KILL_S)
    await asyncio.to_thread(ray.kill, host.actor)


async def _killed_by(helper: Any, group: ProcessGroup) -> bool:
    """An actor that already runs spares the second that a task needs to start."""
    with suppress(RayError, TimeoutError):
        await asyncio.wait_for(helper.kill_group.remote(group), _HELPER_S)
        return True
    return False
