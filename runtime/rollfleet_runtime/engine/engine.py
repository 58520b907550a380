"""An engine: vLLM's `AsyncLLM`, its connection to the gateway, and the watch on its progress."""

import asyncio
import gc
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from rollfleet_runtime.engine.causes import logged_errors
from rollfleet_runtime.engine.config import build_config
from rollfleet_runtime.engine.processes import ranks_under, read_activity, unlink_native_shared_memory, until_one_ends
from rollfleet_runtime.engine.profiler import Profiler
from rollfleet_runtime.engine.prompts import Prompts
from rollfleet_runtime.engine.requests import RequestMaker
from rollfleet_runtime.engine.sampler import Sampler
from rollfleet_runtime.engine.stalls import StallJudge
from rollfleet_runtime.engine.steps import receive_packed
from rollfleet_runtime.engine.weights import EngineWeights
from rollfleet_runtime.link.connection import ToGateway, listen
from rollfleet_runtime.link.messages import HEARTBEAT_S, Broken
from rollfleet_runtime.link.settings import EngineInfo, EngineSettings, Rendezvous

log = logging.getLogger(__name__)

_DEAD = "vLLM's core process or one of its ranks has died"


class Engine:
    def __init__(
        self, llm: Any, settings: EngineSettings, tasks: tuple[str, ...], weights: EngineWeights | None
    ) -> None:
        self.weights = weights
        self.prompts = Prompts(llm.renderer, generates="generate" in tasks)
        self.llm = llm
        self.profiler = Profiler(llm.engine_core)
        self._maker = RequestMaker(llm, tasks, self.prompts, weights)
        self._judge = StallJudge(settings.device)
        self._sampler: Sampler | None = None
        self._progressed = True
        self._long_tasks = 0
        self._kv_cache_usage = 0.0
        self._pauses: list[float] = []
        self._broken: Broken | None = None
        duties = [self._read_steps(), self._beat(), self._take_readings()]
        if llm.vllm_config.parallel_config.world_size > 1:
            duties.append(self._watch_ranks())
        self._tasks = [asyncio.create_task(self._or_break(duty)) for duty in duties]

    @classmethod
    async def start(cls, settings: EngineSettings, meeting: Rendezvous) -> Self:
        def build() -> Any:
            # Built outside the event loop, AsyncLLM starts no reader of the core's outputs, and leaves them to us.
            return AsyncLLM.from_vllm_config(build_config(settings, meeting, 0), disable_log_stats=True)

        llm = await asyncio.to_thread(build)
        receive_packed(llm.engine_core)
        await llm.update_weight_version("0")
        weights = await EngineWeights.start(llm, settings.on_weight_update) if settings.policy else None
        # A full collection over vLLM's modules would stall sampling for most of a second.
        gc.freeze()
        return cls(llm, settings, await llm.get_supported_tasks(), weights)

    async def listen(self, address: str) -> EngineInfo:
        secret = secrets.token_bytes(32)
        self._server = await listen(address, secret, self._serve)
        return EngineInfo(
            address=address,
            port=self._server.sockets[0].getsockname()[1],
            secret=secret,
            pid=os.getpid(),
            max_num_seqs=self.llm.vllm_config.scheduler_config.max_num_seqs,
            limits=self._maker.limits,
            kv_cache_tokens=self.llm.vllm_config.cache_config.kv_cache_size_tokens or 0,
        )

    @contextmanager
    def long_task(self) -> Iterator[None]:
        """Around work that may hold up steps, so that it is not taken for a hang."""
        self._long_tasks += 1
        try:
            yield
        finally:
            self._long_tasks -= 1

    async def _serve(self, gateway: ToGateway) -> None:
        """A new gateway takes over from the last, whose node may have vanished without closing its connection."""
        if self._sampler is not None:
            self._sampler.gateway.close()
        self._sampler = sampler = Sampler(self.llm, self._maker, gateway)
        self._report()
        await self._or_break(sampler.obey())

    async def _read_steps(self) -> None:
        while True:
            step = await self.llm.engine_core.get_output_async()
            self._progressed = True
            self.profiler.steps_seen += 1
            if self._sampler is not None:
                await self._sampler.absorb(step)

    async def _take_readings(self) -> None:
        """Apart from the heartbeat, since the core answers only between steps."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._kv_cache_usage, pauses = await self.llm.engine_core.call_utility_async("take_readings")
            self._pauses += pauses

    async def _watch_ranks(self) -> None:
        unlink_native_shared_memory()
        await until_one_ends(ranks_under(self.llm.engine_core.resources.engine_manager.processes[0].pid))
        raise EngineDeadError

    async def _beat(self) -> None:
        probe: asyncio.Task[None] | None = None
        last_beat = time.monotonic()
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._report()
            last_beat = self._report_usage(last_beat)
            if self.llm.errored:
                raise EngineDeadError
            if self._progressed:
                self._progressed = False
                self._judge.progressed()
                continue
            # A question makes ranks spin for a second, so those of an idle engine are only looked at.
            if self._sampler and self._sampler.busy and (probe is None or probe.done()):
                probe = asyncio.create_task(self._or_break(self._ask_every_rank()))
            activity = await asyncio.to_thread(read_activity)
            asked = probe is not None and not probe.done()
            long_task = bool(self._long_tasks or (self.weights and self.weights.updating))
            if verdict := self._judge.silent(activity, asked, long_task):
                self._break(verdict)

    async def _ask_every_rank(self) -> None:
        """Answered between steps, so it also shows progress in a chunked prefill, which has no outputs."""
        await self.llm.collective_rpc("check_health")
        self._progressed = True

    async def _or_break(self, work: Awaitable[None]) -> None:
        try:
            await work
        except EngineDeadError:
            self._break(Broken(". Its last error: ".join([_DEAD, *logged_errors()[-1:]])))
        except Exception as error:
            log.exception("The engine failed")
            self._break(Broken(f"{type(error).__name__}: {error}"))

    def _break(self, verdict: Broken) -> None:
        self._broken = self._broken or verdict
        self._report()

    def _report(self) -> None:
        if self._sampler is not None:
            self._sampler.report_progress()
            if self._broken:
                self._sampler.gateway.send(self._broken)

    def _report_usage(self, since: float) -> float:
        now = time.monotonic()
        if self._sampler is not None:
            usage = self._sampler.take_usage()
            usage.seconds, usage.kv_cache_usage, usage.stalled = now - since, self._kv_cache_usage, self._judge.stalled
            usage.pauses, self._pauses = self._pauses, []
            self._sampler.gateway.send(usage)
        return now
