"""Padded tensors to train on."""

# Without this, `inspect.signature` fails on the annotations that name torch.
from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from rollfleet.errors import InvalidRequestError
from rollfleet.pytorch import require_torch

if TYPE_CHECKING:
    import torch

# As they travel. NumPy and `struct` both read these codes.
INT32, FLOAT32 = "<i", "<f"


@dataclass(frozen=True)
class Batch:
    """A row per sample: its prompt, its generated tokens, then padding. Each value lines up with `input_ids`."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    mask: torch.Tensor
    """True on generated tokens."""
    logprobs: torch.Tensor
    """0 outside `mask`."""
    versions: torch.Tensor
    """-1 outside `mask`."""
    group_index: torch.Tensor
    """For each row, its group's position in `Groups`."""


class Row(NamedTuple):
    group: int
    prompt: NDArray[Any]
    ids: NDArray[Any]
    logprobs: NDArray[Any]
    versions: NDArray[Any]


def as_array(values: Sequence[float], dtype: str) -> NDArray[Any]:
    """`struct` reads a list three times as fast as NumPy does."""
    return np.frombuffer(struct.pack(f"<{len(values)}{dtype[1:]}", *values), dtype)


def pad_rows(rows: list[Row], pad_token_id: int, device: torch.device | str) -> Batch:
    require_torch("to_tensors")
    import torch

    if not isinstance(pad_token_id, SupportsIndex):
        raise InvalidRequestError(f"pad_token_id must be an integer, not {pad_token_id!r}. Any will do: it is masked.")
    shape = (len(rows), max((len(row.prompt) + len(row.ids) for row in rows), default=0))
    ids, versions = np.full(shape, pad_token_id, np.int64), np.full(shape, -1, np.int64)
    attention, logprobs = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    for at, row in enumerate(rows):
        if not len(row.ids) == len(row.logprobs) == len(row.versions):
            raise InvalidRequestError(f"Row {at}: token_ids, logprobs and versions must stay equally long.")
        start = len(row.prompt)
        end = start + len(row.ids)
        ids[at, :start], ids[at, start:end], attention[at, :end] = row.prompt, row.ids, 1
        logprobs[at, start:end], versions[at, start:end] = row.logprobs, row.versions
    arrays = (ids, attention, versions >= 0, logprobs, versions, np.array([row.group for row in rows], np.int64))
    return Batch(*(torch.from_numpy(array).to(device) for array in arrays))
