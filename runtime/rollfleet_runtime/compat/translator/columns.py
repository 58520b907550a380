"""The logprobs of /v1/completions, written a column at a time.

vLLM makes several objects for each token and then takes them apart, which is most of what such a reply costs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.entrypoints.generate.base.serving import format_token_id_placeholder
from vllm.entrypoints.openai.completion.protocol import CompletionLogProbs
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens

from rollfleet_runtime.compat.translator.spelling import UNFINISHED

# JSON has no infinity, and this is OpenAI's stand-in.
_LOWEST = -9999.0
# No character has more bytes.
_CONTEXT_TOKENS = 4

_by_id: Callable[[int], str] = cache(format_token_id_placeholder)


@dataclass
class Columns:
    """Some tokens of a sample, and for each the logprobs of itself and of the likeliest, by name."""

    names: list[str]
    logprobs: list[float]
    likeliest: list[dict[str, float]]

    def written(self, offset: int) -> Any:
        offsets = list(accumulate(map(len, self.names), initial=offset))[:-1]
        return CompletionLogProbs.model_construct(
            text_offset=offsets, token_logprobs=self.logprobs, tokens=self.names, top_logprobs=self.likeliest
        )


class ColumnWriter:
    """For one sample. `processor` is vLLM's `LogprobsProcessor`, with no tokenizer if tokens are named by id."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._sampled: list[int] = []

    def write(self, ids: NDArray[Any], logprobs: NDArray[Any]) -> Columns:
        """A row for each token: the sampled one, then the likeliest."""
        start, id_columns = len(self._sampled), ids.T.tolist()
        self._sampled += id_columns[0]
        names, *other_names = (self._names(column, start) for column in id_columns)
        own, *others = np.maximum(logprobs, _LOWEST).T.tolist()
        likeliest = [{name: logprob} for name, logprob in zip(names, own, strict=True)]
        for column in zip(other_names, others, strict=True):
            for entry, name, logprob in zip(likeliest, *column, strict=True):
                # Parts of characters can share a name.
                if name not in entry or logprob > entry[name]:
                    entry[name] = logprob
        return Columns(names, own, likeliest)

    def _names(self, ids: list[int], start: int) -> list[str]:
        if self._processor.tokenizer is None:
            return list(map(_by_id, ids))
        names = list(map(_by_text(self._processor.tokenizer), ids))
        for row, name in enumerate(names):
            if name.endswith(UNFINISHED):
                before = self._sampled[max(0, start + row - _CONTEXT_TOKENS) : start + row]
                names[row] = self._processor._correct_decoded_token(ids[row], before)
        return names


def accept_columns(serving: Any) -> None:
    """Lets vLLM's handler of completions take `Columns` as an output's logprobs."""
    stock = serving._create_completion_logprobs

    def create(*, top_logprobs: Any, initial_text_offset: int = 0, **rest: Any) -> Any:
        if isinstance(top_logprobs, Columns):
            return top_logprobs.written(initial_text_offset)
        return stock(top_logprobs=top_logprobs, initial_text_offset=initial_text_offset, **rest)

    serving._create_completion_logprobs = create


@cache
def _by_text(tokenizer: Any) -> Callable[[int], str]:
    return cache(lambda token: convert_ids_list_to_tokens(tokenizer, [token])[0])
