"""The fleet's tokens for one prompt, as vLLM's `RequestOutput`s."""

import asyncio
import time
from collections.abc import AsyncGenerator
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.outputs import LogprobsTensors

from rollfleet.wire.samples import Completion, Tokens
from rollfleet_runtime.compat.messages import Ended, Step
from rollfleet_runtime.compat.translator.choice import Choice, speller, unpack

# An event costs ten times as much as a token in it, and no reader sees this gap.
_STREAM_GAP_S = 0.025
_COMPLETION = msgspec.msgpack.Decoder(Completion)


class Outputs:
    def __init__(self, tokenizer: Any, params: Any, prompt_ids: list[int], text: str | None, spell: bool) -> None:
        self._request = SimpleNamespace(
            request_id="", sampling_params=params, prompt_token_ids=prompt_ids, prompt_embeds=None
        )
        self._params = params
        self._text = text
        self._tokenizer = tokenizer if params.detokenize else None
        self._spell = spell
        # A prompt's logprobs come with a sample's end, and a stream must begin with them.
        self._streams = params.output_kind == RequestOutputKind.DELTA and params.prompt_logprobs is None
        self._news = asyncio.Event()
        self._steps: dict[int, list[Tokens]] = {}
        self._ends: dict[int, Ended] = {}
        self._running = params.n
        self._next_output = 0.0

    def put(self, news: Step | Ended) -> None:
        if isinstance(news, Ended):
            self._ends[news.sample] = news
            self._running -= 1
            if self._streams or not self._running:
                self._news.set()
        elif self._streams:
            if not self._steps:
                asyncio.get_running_loop().call_later(self._next_output - time.monotonic(), self._news.set)
            self._steps.setdefault(news.sample, []).append(news.tokens)

    async def read(self) -> AsyncGenerator[Any, None]:
        """A stream's first tokens and its last go out at once, and those between in batches."""
        choices: dict[int, Choice] = {}
        finished = False
        while not finished:
            await self._news.wait()
            self._news.clear()
            steps, ends, self._steps, self._ends = self._steps, self._ends, {}, {}
            if not steps and not ends:
                continue
            finished, self._next_output = not self._running, time.monotonic() + _STREAM_GAP_S
            outputs, scored = [], None
            for sample in sorted(steps.keys() | ends.keys()):
                choice = choices.pop(sample, None) or Choice(sample, self._request, self._tokenizer, self._spell)
                if end := ends.get(sample):
                    completion = _COMPLETION.decode(end.completion)
                    outputs.append(choice.end(completion, end.aborted))
                    scored = scored or self._prompt_logprobs(completion)
                else:
                    outputs.append(choice.go_on(_joined(steps[sample])))
                    choices[sample] = choice
            yield RequestOutput("", self._text, self._request.prompt_token_ids, scored, outputs, finished)

    def _prompt_logprobs(self, completion: Completion) -> Any:
        if self._params.prompt_logprobs is None:
            return None
        processor = LogprobsProcessor.from_new_request(speller(self._tokenizer), self._request)
        if completion.prompt_ids and completion.prompt_logprobs and completion.prompt_ranks:
            columns = (completion.prompt_ids, completion.prompt_logprobs, completion.prompt_ranks)
            processor._update_prompt_logprobs(LogprobsTensors(*(torch.tensor(unpack(each)) for each in columns)))
        return processor.prompt_logprobs


def _joined(steps: list[Tokens]) -> Tokens:
    return Tokens(*map(b"".join, zip(*map(msgspec.structs.astuple, steps), strict=True)))
