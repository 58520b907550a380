"""The fleet's tokens for one prompt, as vLLM's `RequestOutput`s, with its own detokenizer and logprobs."""

import asyncio
from array import array
from collections.abc import AsyncGenerator
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from vllm.outputs import CompletionOutput, RequestOutput, WeightVersionSpan
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from rollfleet.wire.samples import Array, Completion, Tokens
from rollfleet_runtime.compat.messages import Ended, Step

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

    def put(self, news: Step | Ended) -> None:
        if isinstance(news, Ended):
            self._ends[news.sample] = news
            self._running -= 1
        elif self._streams:
            self._steps.setdefault(news.sample, []).append(news.tokens)
        if self._streams or not self._running:
            self._news.set()

    async def read(self) -> AsyncGenerator[Any, None]:
        """Steps that came while the reader was busy go out as one."""
        choices: dict[int, _Choice] = {}
        finished = False
        while not finished:
            await self._news.wait()
            self._news.clear()
            steps, ends, self._steps, self._ends = self._steps, self._ends, {}, {}
            finished = not self._running
            outputs, scored = [], None
            for sample in sorted(steps.keys() | ends.keys()):
                choice = choices.pop(sample, None) or _Choice(sample, self._request, self._tokenizer, self._spell)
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
        processor = LogprobsProcessor.from_new_request(self._tokenizer, self._request)
        if completion.prompt_ids and completion.prompt_logprobs and completion.prompt_ranks:
            columns = (completion.prompt_ids, completion.prompt_logprobs, completion.prompt_ranks)
            processor._update_prompt_logprobs(LogprobsTensors(*(torch.tensor(_unpack(each)) for each in columns)))
        return processor.prompt_logprobs


class _Choice:
    def __init__(self, index: int, request: Any, tokenizer: Any, spell: bool) -> None:
        self._index = index
        self._top = request.sampling_params.logprobs
        self._detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)
        # Decoding each token by itself costs more than all else here.
        self._logprobs = LogprobsProcessor.from_new_request(tokenizer if spell else None, request)
        self._given = 0

    def go_on(self, tokens: Tokens) -> Any:
        return self._output(tokens, 0, finished=False, on_stop_token=False)

    def end(self, completion: Completion, aborted: bool) -> Any:
        on_stop_token = completion.finish_reason == "stop" and not isinstance(completion.stop_reason, str)
        output = self._output(completion.tokens, self._given, finished=True, on_stop_token=on_stop_token)
        output.finish_reason = "abort" if aborted else completion.finish_reason
        output.stop_reason = completion.stop_reason
        output.routed_experts = completion.routed_experts and _unpack(completion.routed_experts)
        output.weight_versions, start = [], 0
        for version, run in groupby(array("i", completion.tokens.versions)):
            output.weight_versions.append(WeightVersionSpan(str(version), start, start := start + len(list(run))))
        return output

    def _output(self, tokens: Tokens, start: int, finished: bool, on_stop_token: bool) -> Any:
        ids = array("i", tokens.ids)[start:].tolist()
        self._detokenizer.update(ids, on_stop_token)
        logprobs = self._logprobs.logprobs
        if logprobs is not None:
            self._logprobs._update_sample_logprobs(self._rows(tokens, start))
            logprobs = logprobs[self._given :] if self._given else logprobs
        self._given += len(ids)
        return CompletionOutput(
            self._index, self._detokenizer.get_next_output_text(finished, True), ids, None, logprobs
        )

    def _rows(self, tokens: Tokens, start: int) -> Any:
        """For each token: its id and logprob, then those of the likeliest. Its rank is not known, which is 0."""

        def beside(own: bytes, likeliest: bytes, dtype: str) -> NDArray[Any]:
            column = np.frombuffer(own, dtype)[:, None]
            return np.hstack([column, np.frombuffer(likeliest, dtype).reshape(-1, self._top)]) if self._top else column

        ids, logprobs = beside(tokens.ids, tokens.top_ids, "<i4"), beside(tokens.logprobs, tokens.top_logprobs, "<f4")
        return LogprobsLists(ids[start:], logprobs[start:], np.zeros(len(tokens), int)[start:])


def _joined(steps: list[Tokens]) -> Tokens:
    return Tokens(*map(b"".join, zip(*map(msgspec.structs.astuple, steps), strict=True)))


def _unpack(packed: Array) -> NDArray[Any]:
    return np.frombuffer(packed.data, packed.dtype).reshape(packed.shape)
