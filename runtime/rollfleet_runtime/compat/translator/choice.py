"""One sample's tokens as vLLM's `CompletionOutput`s, made by its own detokenizer and logprobs processor."""

from array import array
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.outputs import CompletionOutput, SamplingMask, WeightVersionSpan
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.outputs import LogprobsLists

from rollfleet.wire.samples import Array, Completion, Tokens
from rollfleet_runtime.compat.translator.columns import ColumnWriter
from rollfleet_runtime.compat.translator.spelling import feed, speller


@dataclass
class LogprobStyle:
    """What a reply needs of its logprobs."""

    spelled: bool = True
    """Tokens are named by their text."""
    in_columns: bool = False


class Choice:
    def __init__(self, index: int, request: Any, tokenizer: Any, style: LogprobStyle) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._prompt_ids = request.prompt_token_ids
        self._top = request.sampling_params.logprobs
        self._detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)
        self._logprobs = LogprobsProcessor.from_new_request(
            speller(tokenizer) if tokenizer is not None and style.spelled else None, request
        )
        # With no tokenizer to spell tokens, vLLM's own code says so.
        in_columns = style.in_columns and (tokenizer is not None or not style.spelled)
        self._columns = ColumnWriter(self._logprobs) if in_columns else None
        self._given = 0

    def go_on(self, tokens: Tokens) -> Any:
        return self._output(tokens, 0, finished=False, on_stop_token=False)

    def end(self, completion: Completion, aborted: bool) -> Any:
        on_stop_token = completion.finish_reason == "stop" and not isinstance(completion.stop_reason, str)
        output = self._output(completion.tokens, self._given, finished=True, on_stop_token=on_stop_token)
        output.finish_reason = "abort" if aborted else completion.finish_reason
        output.stop_reason = completion.stop_reason
        output.routed_experts = completion.routed_experts and unpack(completion.routed_experts)
        output.weight_versions, start = [], 0
        for version, run in groupby(array("i", completion.tokens.versions)):
            output.weight_versions.append(WeightVersionSpan(str(version), start, start := start + len(list(run))))
        return output

    def _output(self, tokens: Tokens, start: int, finished: bool, on_stop_token: bool) -> Any:
        ids = array("i", tokens.ids)[start:].tolist()
        feed(self._detokenizer, self._tokenizer, self._prompt_ids, ids, on_stop_token)
        logprobs = None if self._top is None else self._new_logprobs(self._rows(tokens, start))
        self._given += len(ids)
        text = self._detokenizer.get_next_output_text(finished, True)
        output = CompletionOutput(self._index, text, ids, None, logprobs)
        if tokens.masks and (masks := tokens.sampling_mask()):
            output.sampling_mask = SamplingMask(masks[start:])
        return output

    def _new_logprobs(self, rows: Any) -> Any:
        if self._columns:
            return self._columns.write(rows.logprob_token_ids, rows.logprobs)
        self._logprobs._update_sample_logprobs(rows)
        return self._logprobs.logprobs[self._given :] if self._given else self._logprobs.logprobs

    def _rows(self, tokens: Tokens, start: int) -> Any:
        """For each token: its id and logprob, then those of the likeliest. Its rank is not known, which is 0."""

        def beside(own: bytes, likeliest: bytes, dtype: str) -> NDArray[Any]:
            column = np.frombuffer(own, dtype)[:, None]
            return np.hstack([column, np.frombuffer(likeliest, dtype).reshape(-1, self._top)]) if self._top else column

        ids, logprobs = beside(tokens.ids, tokens.top_ids, "<i4"), beside(tokens.logprobs, tokens.top_logprobs, "<f4")
        return LogprobsLists(ids[start:], logprobs[start:], np.zeros(len(tokens), int)[start:])


def unpack(packed: Array) -> NDArray[Any]:
    return np.frombuffer(packed.data, packed.dtype).reshape(packed.shape)
