"""Where the words of a checkpoint tensor lie in memory, and edits to them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollfleet.weights.codec import Words

# So that an index into a region fits 32 bits, with room for a kernel's last tile.
MAX_REGION_WORDS = 1 << 30
_INT32_MAX = 2**31 - 1
WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True, slots=True)
class Region:
    """`words[r, c]` is word `start + r * stride + c` of a checkpoint tensor. Rows do not overlap."""

    tensor: int
    start: int
    stride: int
    words: torch.Tensor

    @classmethod
    def flat(cls, tensor: int, start: int, words: torch.Tensor) -> Region:
        return cls(tensor, start, len(words), words[None])

    @property
    def shard(self) -> tuple[int, ...]:
        """Equal for regions that hold the same words of the same tensor."""
        return (self.tensor, self.start, self.stride, *self.words.shape)

    def words_before(self, position: int) -> int:
        """How many of this region's words come before a position in the tensor."""
        row, column = divmod(max(position - self.start, 0), self.stride)
        columns = self.words.shape[1]
        return min(row * columns + min(column, columns), self.words.numel())

    def select(self, start: int, index: NDArray[np.int32], values: Words) -> tuple[NDArray[np.int32], Words]:
        """Of the sorted positions `start + index`, those held here, as indices into this region, with their values."""
        rows, columns = self.words.shape
        offset = self.start - start
        bounds = [min(max(bound, 0), _INT32_MAX) for bound in (offset, offset + (rows - 1) * self.stride + columns)]
        first, last = index.searchsorted(np.array(bounds, np.int32)).tolist()
        index, values = index[first:last], values[first:last]
        if first == last:
            return index, values
        if columns == self.stride:
            return index - offset, values
        position = index - np.int64(offset)
        row = position // self.stride
        column = position - row * self.stride
        held = np.flatnonzero(column < columns)
        return (row[held] * columns + column[held]).astype(np.int32), values[held]

    def cut(self, start: int, values: Words) -> tuple[int, Words]:
        """Of the words that begin at position `start`, those held here, and the index of the first in this region."""
        first, last = self.words_before(start), self.words_before(start + len(values))
        columns = self.words.shape[1]
        if first == last:
            return first, values[:0]
        if columns == self.stride:
            return first, values[self.start + first - start :][: last - first]
        # Padded to whole rows, so that one slice picks the columns.
        top, bottom = first // columns, (last - 1) // columns + 1
        origin = self.start + top * self.stride
        rows = np.empty((bottom - top) * self.stride, values.dtype)
        part = values[max(origin - start, 0) : origin - start + len(rows)]
        rows[max(start - origin, 0) :][: len(part)] = part
        return first, rows.reshape(-1, self.stride)[:, :columns].reshape(-1)[first - top * columns :][: last - first]


@dataclass(frozen=True, slots=True)
class Edit:
    """With an `index`, adds `values` to those words of the region. With none, overwrites its words from `first` on."""

    region: Region
    values: torch.Tensor
    index: torch.Tensor | None = None
    first: int = 0


def bounded(region: Region) -> Iterator[Region]:
    """The region, in pieces that the kernels can index."""
    rows, columns = region.words.shape
    height = max(MAX_REGION_WORDS // columns, 1)
    for row in range(0, rows, height):
        for column in range(0, columns, MAX_REGION_WORDS):
            words = region.words[row : row + height, column : column + MAX_REGION_WORDS]
            stride = region.stride if len(words) > 1 else words.shape[1]
            yield Region(region.tensor, region.start + row * region.stride + column, stride, words)


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(WORD_TYPES[min(tensor.itemsize, 4)])


def to_numpy(words: torch.Tensor) -> Words:
    array: Words = words.numpy().view(f"u{words.itemsize}")
    return array


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(WORD_TYPES[array.itemsize])
