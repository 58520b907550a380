"""Runs one gateway's orders on vLLM's core.

It reads the core's outputs itself. vLLM's output processor builds objects for each token, which costs several times as
much as appending to arrays.
"""

import asyncio
from itertools import count
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from rollfleet.errors import InvalidRequestError, RollfleetError, SampleError
from rollfleet.wire.failure import Failure
from rollfleet.wire.samples import Completion, Tokens
from rollfleet_runtime.engine.progress import ProgressWriter, StreamWriter
from rollfleet_runtime.engine.running import Running, pack
from rollfleet_runtime.link.connection import ToGateway
from rollfleet_runtime.link.messages import Done, Failed, HandedBack, Recall, Run, Usage

if TYPE_CHECKING:
    from rollfleet_runtime.engine.requests import RequestMaker

# Tickets start again with each gateway, so they cannot name requests in the core.
_request_numbers = count()


class Sampler:
    def __init__(self, llm: Any, maker: RequestMaker, gateway: ToGateway) -> None:
        self.gateway = gateway
        self._core = llm.engine_core
        self._tokenizer = llm.tokenizer
        self._maker = maker
        self._running: dict[str, Running] = {}
        self._request_ids: dict[int, str] = {}
        self._progress = ProgressWriter()
        self._usage = Usage()
        self._streams = StreamWriter(gateway.send)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    async def obey(self) -> None:
        """Carry out orders in turn until the connection ends. Then no one wants the samples, so drop them."""
        try:
            async for orders in self.gateway.frames():
                for order in orders:
                    if isinstance(order, Run):
                        await self._start(order)
                    else:
                        await self._withdraw(order.tickets, hand_back=isinstance(order, Recall))
        finally:
            await self._withdraw(list(self._request_ids), hand_back=False)

    def report_progress(self) -> None:
        self.gateway.send(self._progress.write([sample for sample in self._running.values() if not sample.streams]))

    def take_usage(self) -> Usage:
        """Tokens are counted here and when a sample leaves, which costs nothing for each one."""
        running = sum(len(sample.ids) - sample.began_at for sample in self._running.values())
        usage, self._usage = self._usage, Usage(tokens=-running)
        usage.tokens += running
        return usage

    async def absorb(self, step: Any) -> None:
        version = int(step.weight_version or 0)
        packed = step.packed_logprobs
        cut_short = []
        for position, output in enumerate(step.outputs):
            sample = self._running.get(output.request_id)
            if sample is None:
                continue
            if (prefill := output.prefill_stats) is not None:
                self._usage.prompt_tokens += prefill.num_prompt_tokens
                self._usage.cached_tokens += prefill.num_cached_tokens
            reason = None if output.finish_reason is None else str(output.finish_reason)
            try:
                if new_ids := output.new_token_ids:
                    sample.extend(new_ids, packed, version, reason == "stop", packed.cu_num_generated_tokens[position])
                if output.new_sampling_mask is not None:
                    sample.note_masks(output.new_sampling_mask.to_nested_list())
                if (scored := output.new_prompt_logprobs_tensors) is not None:
                    sample.note_prompt_logprobs(*map(np.asarray, scored[:3]))
                if output.routed_experts is not None:
                    sample.note_experts(output.routed_experts)
                if reason is None and sample.stop_string is None:
                    if sample.streams:
                        self._streams.note(sample)
                    continue
                self._finish(sample, output, reason, version)
            except SampleError as error:
                self.gateway.send(Failed(sample.ticket, Failure.of(error)))
            self._forget(sample)
            if reason is None:
                cut_short.append(output.request_id)
        if cut_short:
            await self._core.abort_requests_async(cut_short)

    def _finish(self, sample: Running, output: Any, reason: str | None, version: int) -> None:
        if output.pooling_output is not None:
            scores = output.pooling_output.float().numpy().ravel()
            if not np.isfinite(scores).all():
                raise SampleError("its score is not finite.")
            completion = Completion(Tokens(), "stop", scores=pack(scores))
        elif sample.is_complete(reason):
            completion = sample.complete(reason == "stop", output.stop_reason, self._tokenizer)
        elif reason in ("length", "abort"):
            self._hand_back(sample)
            return
        else:
            raise SampleError(f"vLLM ended a sample with the reason '{reason}'. The engine's log says why.")
        self._usage.samples += 1
        encoded = msgspec.Raw(msgspec.msgpack.encode(completion))
        self.gateway.send(Done(sample.ticket, encoded, sample.versions[0] if sample.ids else version))

    async def _start(self, run: Run) -> None:
        made = []
        try:
            prompt = await self._maker.prompt_of(run)
            for leg in run.legs:
                made.append(await self._maker.make(str(next(_request_numbers)), run, leg, prompt))
                # A large group of long prompts takes seconds, in which heartbeats must go on.
                await asyncio.sleep(0)
        except Exception as error:
            refusal = error if isinstance(error, RollfleetError) else InvalidRequestError(str(error) or repr(error))
            self.gateway.send(Failed(run.legs[-1].ticket, Failure.of(refusal)))
            return
        for sample, request in made:
            sample.streams = run.stream
            self._running[request.request_id] = sample
            self._request_ids[sample.ticket] = request.request_id
            await self._core.add_request_async(request)

    async def _withdraw(self, tickets: list[int], hand_back: bool) -> None:
        withdrawn = []
        for ticket in tickets:
            if (request_id := self._request_ids.get(ticket)) is None:
                continue
            sample = self._running[request_id]
            if hand_back:
                if sample.ids and not sample.movable:
                    continue
                self._hand_back(sample)
            self._forget(sample)
            withdrawn.append(request_id)
        await self._core.abort_requests_async(withdrawn)

    def _hand_back(self, sample: Running) -> None:
        # Its next engine streams only what comes after these tokens.
        self._streams.flush(sample)
        self.gateway.send(HandedBack(sample.ticket, sample.tokens()))

    def _forget(self, sample: Running) -> None:
        self._usage.tokens += len(sample.ids) - sample.began_at
        self._streams.forget(sample)
        del self._running[self._request_ids.pop(sample.ticket)]
