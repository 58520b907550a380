"""An engine: vLLM's `AsyncLLM`, its connection to the gateway, and the watch on its progress."""

import asyncio
import gc
import logging
import os
import secrets
from collections.abc import Awaitable
from typing import Any, Self

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from rollfleet_runtime.engine.causes import logged_errors
from rollfleet_runtime.engine.config import build_config
from rollfleet_runtime.engine.processes import ranks_under, read_activity, unlink_native_shared_memory, until_one_ends
from rollfleet_runtime.engine.prompts import Prompts
from rollfleet_runtime.engine.requests import RequestMaker
from rollfleet_runtime.engine.sampler import Sampler
from rollfleet_runtime.engine.stalls import StallJudge
from rollfleet_runtime.engine.steps import pack_logprobs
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
        self._maker = RequestMaker(llm, tasks, self.prompts, weights)
        self._judge = StallJudge(settings.device)
        self._sampler: Sampler | None = None
        self._progressed = True
        self._broken: str | None = None
        duties = [self._read_steps(), self._beat()]
        if llm.vllm_config.parallel_config.world_size > 1:
            duties.append(self._watch_ranks())
        self._tasks = [asyncio.create_task(self._or_break(duty)) for duty in duties]

    @classmethod
    async def start(cls, settings: EngineSettings, meeting: Rendezvous) -> Self:
        def build() -> Any:
            # Built outside the event loop, AsyncLLM starts no reader of the core's outputs, and leaves them to us.
            return AsyncLLM.from_vllm_config(build_config(settings, meeting, 0), disable_log_stats=True)

        llm = await asyncio.to_thread(build)
        pack_logprobs(llm.engine_core)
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
        )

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
            if self._sampler is not None:
                await self._sampler.absorb(step)

    async def _watch_ranks(self) -> None:
        unlink_native_shared_memory()
        await until_one_ends(ranks_under(self.llm.engine_core.resources.engine_manager.processes[0].pid))
        raise EngineDeadError

    async def _beat(self) -> None:
        probe: asyncio.Task[None] | None = None
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._report()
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
            if reason := self._judge.silent(activity, asked, updating=bool(self.weights and self.weights.updating)):
                self._break(reason)

    async def _ask_every_rank(self) -> None:
        """Answered between steps, so it also shows progress in a chunked prefill, which has no outputs."""
        await self.llm.collective_rpc("check_health")
        self._progressed = True

    async def _or_break(self, work: Awaitable[None]) -> None:
        try:
            await work
        except EngineDeadError:
            self._break(". Its last error: ".join([_DEAD, *logged_errors()[-1:]]))
        except Exception as error:
            log.exception("The engine failed")
            self._break(f"{type(error).__name__}: {error}")

    def _break(self, reason: str) -> None:
        self._broken = self._broken or reason
        self._report()

    def _report(self) -> None:
        if self._sampler is not None:
            self._sampler.report_progress()
            if self._broken:
                self._sampler.gateway.send(Broken(self._broken))
