"""What sampling returns: samples, their groups, and padded tensors to train on."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollfleet.wire.samples import Array, Completion, Finished

if TYPE_CHECKING:
    import torch

_COMPLETION = msgspec.msgpack.Decoder(Completion)


@dataclass(slots=True)
class Sample:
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
        return min((sample.versions[0] for sample in self.samples if sample.versions), default=0)


@dataclass(frozen=True)
class Batch:
    """A row per sample: its prompt, its generated tokens, then padding. Each value lines up with `input_ids`."""

    input_ids: "torch.Tensor"
    attention_mask: "torch.Tensor"
    mask: "torch.Tensor"
    """True on generated tokens."""
    logprobs: "torch.Tensor"
    """0 outside `mask`."""
    versions: "torch.Tensor"
    """-1 outside `mask`."""
    group_index: "torch.Tensor"
    """For each row, its group's position in `Groups`."""


class Groups(list[Group]):
    @property
    def samples(self) -> list[Sample]:
        """Every sample, in the order of the rows of `to_tensors`."""
        return [sample for group in self for sample in group.samples]

    def to_tensors(self, pad_token_id: int = 0, device: "torch.device | str" = "cpu") -> Batch:
        import torch

        owners = [position for position, group in enumerate(self) for _ in group.samples]
        prompts = [np.array(group.prompt_token_ids, np.int64) for group in self]
        samples = self.samples
        starts = np.array([len(prompts[owner]) for owner in owners], np.int64)
        ends = starts + np.array([len(sample.token_ids) for sample in samples], np.int64)
        shape = (len(samples), int(ends.max(initial=0)))
        ids = np.full(shape, pad_token_id, np.int64)
        logprobs = np.zeros(shape, np.float32)
        versions = np.full(shape, -1, np.int64)
        for row, (owner, sample, start, end) in enumerate(zip(owners, samples, starts, ends, strict=True)):
            ids[row, :start] = prompts[owner]
            ids[row, start:end] = sample.token_ids
            logprobs[row, start:end] = sample.logprobs
            versions[row, start:end] = sample.versions
        attention = (np.arange(shape[1]) < ends[:, None]).astype(np.int64)
        arrays = (ids, attention, versions >= 0, logprobs, versions, np.array(owners, np.int64))
        return Batch(*(torch.from_numpy(array).to(device) for array in arrays))


def read_group(finished: Finished, prompt_ids: bytes, metadata: Any) -> Group:
    samples = [_read_sample(_COMPLETION.decode(raw)) for raw in finished.completions]
    return Group(finished.index, np.frombuffer(prompt_ids, "<i4").tolist(), samples, metadata)


def _read_sample(completion: Completion) -> Sample:
    tokens = completion.tokens
    sample = Sample(
        np.frombuffer(tokens.ids, "<i4").tolist(),
        np.frombuffer(tokens.logprobs, "<f4").tolist(),
        np.frombuffer(tokens.versions, "<i4").tolist(),
        completion.finish_reason,
        completion.stop_reason,
        completion.text,
    )
    if tokens.top_ids:
        ids = np.frombuffer(tokens.top_ids, "<i4").reshape(len(tokens), -1)
        sample.top_logprobs = _alternatives(ids, np.frombuffer(tokens.top_logprobs, "<f4").reshape(ids.shape))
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
