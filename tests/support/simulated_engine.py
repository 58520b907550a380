"""An engine whose vLLM is arithmetic. The sampler above it is the real one.

A token is a function of all that comes before it, and its logprob gives away the version that sampled it, so a sample
that was joined or labelled wrongly cannot pass `check_sample`.
"""

import asyncio
from array import array
from itertools import islice
from types import SimpleNamespace

import msgspec
import numpy as np

from rollfleet.wire.failure import Failure
from rollfleet.wire.samples import Text
from rollfleet_runtime.engine.running import Running
from rollfleet_runtime.engine.sampler import Sampler
from rollfleet_runtime.link.messages import HEARTBEAT_S, Broken
from rollfleet_runtime.link.settings import ModelLimits

LIMITS = ModelLimits(vocabulary=1000, max_model_len=100_000)
# First tokens of a prompt.
POISON = 666
NOT_A_NUMBER = 667


def next_token(last, position, drawn):
    """`drawn` stands for sampler state that cannot move: the number of draws from a seeded generator."""
    return (31 * last + position + 7 * drawn) % LIMITS.vocabulary


def check_sample(prompt, sample, length, seeded=False):
    expected = list(prompt)
    for drawn in range(length):
        expected.append(next_token(expected[-1], len(expected), drawn if seeded else 0))
    assert sample.token_ids == expected[len(prompt) :]
    assert sample.logprobs == [-1.0 - version for version in sample.versions]
    assert sample.versions == sorted(sample.versions)


class _Output:
    new_prompt_logprobs_tensors = new_sampling_mask = routed_experts = pooling_output = stop_reason = None
    prefill_stats = None

    def __init__(self, request_id, token, finish_reason):
        self.request_id, self.new_token_ids, self.finish_reason = request_id, [token], finish_reason


class SimulatedEngine:
    tokenizer = None

    def __init__(self, max_num_seqs, step_s):
        self.engine_core = self
        self.max_num_seqs = max_num_seqs
        self.version = 0
        self.tokens = 0
        self.requests = {}
        self.broken = False
        self.stalled = False
        self._step_s = step_s
        self._sampler = None
        self._has_work = asyncio.Event()
        self._tasks = [asyncio.create_task(self._step()), asyncio.create_task(self._beat())]

    def serve(self, gateway):
        self._sampler = Sampler(self, self, gateway)
        self._tasks.append(asyncio.create_task(self._sampler.obey()))
        return self._tasks[-1]

    def freeze(self):
        for task in self._tasks:
            task.cancel()

    def crash_core(self):
        self.broken = True
        self._tasks[0].cancel()

    async def render(self, prompts):
        refusal = Failure("InvalidRequestError", "this model has no chat template.")
        return [
            array("i", list(each.text.encode())).tobytes() if isinstance(each, Text) else refusal for each in prompts
        ]

    async def prompt_of(self, run):
        LIMITS.check(run.prompt_ids, run.sampling)
        return array("i", run.prompt_ids)

    async def make(self, request_id, run, leg, prompt):
        sample = Running(leg, run.sampling, run.movable, run.sampling.max_tokens, None)
        ids = prompt + sample.ids
        left = min(sample.limit - len(sample.ids), run.chunk or sample.limit)
        state = {"first": ids[0], "last": ids[-1], "position": len(ids), "seeded": run.sampling.seed is not None}
        return sample, SimpleNamespace(request_id=request_id, left=left, drawn=0, **state)

    async def add_request_async(self, request):
        self.requests[request.request_id] = request
        self._has_work.set()

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            self.requests.pop(request_id, None)

    async def _step(self):
        while await self._has_work.wait():
            await asyncio.sleep(self._step_s)
            while self.stalled:
                await asyncio.sleep(HEARTBEAT_S)
            batch = list(islice(self.requests.values(), self.max_num_seqs))
            if any(request.first == POISON for request in batch):
                self.broken = True
                self._report()
                return
            logprobs = np.array([np.nan if request.first == NOT_A_NUMBER else -1.0 - self.version for request in batch])
            packed = SimpleNamespace(logprobs=logprobs[:, None], cu_num_generated_tokens=range(len(batch)))
            step = {"outputs": list(map(self._advance, batch)), "packed_logprobs": packed}
            self.tokens += len(batch)
            await self._sampler.absorb(SimpleNamespace(weight_version=str(self.version), **step))
            if not self.requests:
                self._has_work.clear()

    def _advance(self, request):
        request.last = next_token(request.last, request.position, request.drawn)
        request.position += 1
        request.drawn += request.seeded
        request.left -= 1
        if not request.left:
            del self.requests[request.request_id]
        return _Output(request.request_id, request.last, None if request.left else "length")

    async def _beat(self):
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._report()
            if self._sampler:
                self._sampler.gateway.send(msgspec.structs.replace(self._sampler.take_usage(), stalled=self.stalled))

    def _report(self):
        if self._sampler:
            self._sampler.report_progress()
            if self.broken:
                self._sampler.gateway.send(Broken("its core has died"))
