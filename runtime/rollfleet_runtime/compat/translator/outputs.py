"""The fleet's tokens for one prompt, as vLLM's `RequestOutput`s."""

import asyncio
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
from rollfleet_runtime.compat.translator.choice import Choice, LogprobStyle, unpack
from rollfleet_runtime.compat.translator.spelling import context_of, speller

_COMPLETION = msgspec.msgpack.Decoder(Completion)


class Outputs:
    def __init__(
        self, tokenizer: Any, params: Any, prompt_ids: list[int], text: str | None, style: LogprobStyle
    ) -> None:
        self._tokenizer = tokenizer if params.detokenize else None
        context = [] if self._tokenizer is None else context_of(prompt_ids, tokenizer, params.skip_special_tokens)
        self._request = SimpleNamespace(
            request_id="", sampling_params=params, prompt_token_ids=context, prompt_embeds=None
        )
        self._prompt_ids = prompt_ids
        self._params = params
        self._text = text
        self._style = style
        # A prompt's logprobs come with a sample's end, and a stream must begin with them.
        self._streams = params.output_kind == RequestOutputKind.DELTA and params.prompt_logprobs is None
        self._news = asyncio.Event()
        self._steps: dict[int, list[Tokens]] = {}
        self._ends: dict[int, Ended] = {}
        self._running = params.n

    def put(self, news: Step | Ended) -> None:
        if isinstance(news, Ended):
            self._ends[news.sample] = news
            self._running -= 1
            if self._streams or not self._running:
                self._news.set()
        elif self._streams:
            self._steps.setdefault(news.sample, []).append(news.tokens)
            self._news.set()

    async def read(self) -> AsyncGenerator[Any]:
        choices: dict[int, Choice] = {}
        finished = False
        while not finished:
            await self._news.wait()
            self._news.clear()
            steps, ends, self._steps, self._ends = self._steps, self._ends, {}, {}
            finished = not self._running
            outputs, scored = [], None
            for sample in sorted(steps.keys() | ends.keys()):
                choice = choices.pop(sample, None) or Choice(sample, self._request, self._tokenizer, self._style)
                if end := ends.get(sample):
                    completion = _COMPLETION.decode(end.completion)
                    outputs.append(choice.end(completion, end.aborted))
                    scored = scored or self._prompt_logprobs(completion)
                else:
                    outputs.append(choice.go_on(Tokens.joined(steps[sample])))
                    choices[sample] = choice
            yield RequestOutput("", self._text, self._prompt_ids, scored, outputs, finished)

    def _prompt_logprobs(self, completion: Completion) -> Any:
        if self._params.prompt_logprobs is None:
            return None
        tokenizer = None if self._tokenizer is None else speller(self._tokenizer)
        processor = LogprobsProcessor.from_new_request(tokenizer, self._request)
        if completion.prompt_ids and completion.prompt_logprobs and completion.prompt_ranks:
            columns = (completion.prompt_ids, completion.prompt_logprobs, completion.prompt_ranks)
            processor._update_prompt_logprobs(LogprobsTensors(*(torch.tensor(unpack(each)) for each in columns)))
        return processor.prompt_logprobs
