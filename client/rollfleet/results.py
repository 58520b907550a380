"""What sampling returns: samples and their groups."""

# Without this, `inspect.signature` fails on the annotations that name torch.
from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollfleet.batches import FLOAT32, INT32, Batch, Row, as_array, pad_rows
from rollfleet.wire.samples import Array, Completion, Finished, Tokens

if TYPE_CHECKING:
    import torch

_COMPLETION = msgspec.msgpack.Decoder(Completion)
_COLUMNS = {"token_ids": INT32, "logprobs": FLOAT32, "versions": INT32}


class _Packed:
    """Makes a column into a list when it is first read, which `to_tensors` never does.

    Lists take seven times the memory of what arrives, and making them would be most of a client's work.
    """

    __slots__ = ("_packed",)
    _packed: dict[str, bytes]

    def _pack(self, tokens: Tokens) -> None:
        self._packed = {"token_ids": tokens.ids, "logprobs": tokens.logprobs, "versions": tokens.versions}
        for name in self._packed:
            delattr(self, name)

    def _column(self, name: str) -> NDArray[Any]:
        try:
            # Once there is a list, its owner may have changed it.
            return as_array(object.__getattribute__(self, name), _COLUMNS[name])
        except AttributeError:
            return np.frombuffer(self._packed[name], _COLUMNS[name])

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _COLUMNS:
                setattr(self, name, self._column(name).tolist())
            return object.__getattribute__(self, name)


@dataclass(slots=True)
class Sample(_Packed):
    """One completion. `token_ids`, `logprobs`, `versions` and `top_logprobs` have an entry per generated token."""

    token_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    finish_reason: Literal["stop", "length"]
    stop_reason: int | str | None = None
    text: str | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float | None] | None = None
    """An entry per prompt token; the first has none."""
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    routed_experts: NDArray[Any] | None = field(default=None, compare=False)
    """[tokens, layers, experts per token], for the prompt and every generated token but the last."""
    scores: list[float] | None = None
    sampling_mask: list[list[int]] | None = None
    """For each token, the ids that it was sampled from. Needs `return_sampling_mask` in the pool's engineArgs."""


@dataclass(slots=True)
class Group:
    """The samples of one prompt."""

    index: int
    """The prompt's position in its list or stream."""
    prompt_token_ids: list[int]
    samples: list[Sample]
    metadata: Any = None

    @property
    def oldest_version(self) -> int:
        columns = (sample._column("versions") for sample in self.samples)
        return min((int(versions[0]) for versions in columns if len(versions)), default=0)


class Groups(list[Group]):
    @property
    def samples(self) -> list[Sample]:
        """Every sample, in the order of the rows of `to_tensors`."""
        return [sample for group in self for sample in group.samples]

    def to_tensors(self, pad_token_id: int = 0, device: torch.device | str = "cpu") -> Batch:
        rows: list[Row] = []
        for position, group in enumerate(self):
            prompt = as_array(group.prompt_token_ids, INT32)
            rows += (Row(position, prompt, *map(sample._column, _COLUMNS)) for sample in group.samples)
        return pad_rows(rows, pad_token_id, device)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Group: ...
    @overload
    def __getitem__(self, index: slice) -> Groups: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Group | Groups:
        return Groups(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)


def read_group(finished: Finished, prompt_ids: bytes, metadata: Any) -> Group:
    samples = [_read_sample(_COMPLETION.decode(raw)) for raw in finished.completions]
    return Group(finished.index, np.frombuffer(prompt_ids, INT32).tolist(), samples, metadata)


def _read_sample(completion: Completion) -> Sample:
    tokens = completion.tokens
    sample = Sample([], [], [], completion.finish_reason, completion.stop_reason, completion.text)
    sample._pack(tokens)
    if tokens.top_ids:
        ids = np.frombuffer(tokens.top_ids, INT32).reshape(len(tokens), -1)
        sample.top_logprobs = _alternatives(ids, np.frombuffer(tokens.top_logprobs, FLOAT32).reshape(ids.shape))
    if tokens.masks:
        sample.sampling_mask = tokens.sampling_mask()
    if completion.prompt_ids and completion.prompt_logprobs:
        ids, logprobs = _read_array(completion.prompt_ids), _read_array(completion.prompt_logprobs)
        sample.prompt_logprobs = [None, *logprobs[:, 0].tolist()]
        if ids.shape[1] > 1:
            sample.prompt_top_logprobs = [None, *_alternatives(ids[:, 1:], logprobs[:, 1:])]
    if completion.routed_experts:
        sample.routed_experts = _read_array(completion.routed_experts).copy()
    if completion.scores:
        sample.scores = _read_array(completion.scores).tolist()
    return sample


def _alternatives(ids: NDArray[Any], logprobs: NDArray[Any]) -> list[dict[int, float]]:
    """Tokens that top-k or top-p cut off have no probability, and are left out."""
    return [
        {token: logprob for token, logprob in zip(tokens, row, strict=True) if logprob != -np.inf}
        for tokens, row in zip(ids.tolist(), logprobs.tolist(), strict=True)
    ]


def _read_array(array: Array) -> NDArray[Any]:
    return np.frombuffer(array.data, array.dtype).reshape(array.shape)
