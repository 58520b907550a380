"""The kernels in NumPy, on chunks that stay in a core's cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollfleet.weights.codec import Words
from rollfleet.weights.kernels import FIRST_FACTOR, POSITION_FACTOR, SECOND_FACTOR
from rollfleet.weights.regions import Edit, Region, from_numpy, to_numpy

# More threads only contend for the GIL.
THREADS = min(os.process_cpu_count() or 1, 8)
_CHUNK = 1 << 17
_TASK = 1 << 22
_BATCHES = 8 * THREADS
_RUN_OFFSETS = np.arange(_CHUNK, dtype=np.uint32)[None] * np.uint32(POSITION_FACTOR)


def digester(regions: Sequence[Region], masks: Sequence[int] | None = None) -> Callable[[], torch.Tensor]:
    tasks = [
        (row, start, region.stride, words)
        for row, region in enumerate(regions)
        for start, words in _chunks(region.start, region.stride, to_numpy(region.words), _TASK)
    ]

    def run() -> torch.Tensor:
        results = _each(lambda task: _digest(*task[1:], masks[task[0]] if masks else 0), tasks)
        sums = np.zeros((len(regions), 2), np.int64)
        np.add.at(sums, [task[0] for task in tasks], np.array(results, np.int64).reshape(-1, 2))
        return torch.from_numpy(sums)

    return run


def editor(edits: Sequence[Edit]) -> Callable[[bool], torch.Tensor]:
    return lambda write: torch.tensor(_each(lambda edit: _edit(edit, write), edits), dtype=torch.int64)


def changes(new: torch.Tensor, old: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    after, before = to_numpy(new), to_numpy(old)
    changed = after != before
    if np.count_nonzero(changed) > most:
        return None
    index = np.flatnonzero(changed)
    return from_numpy(index.astype(np.int32)), from_numpy(after[index] - before[index])


def _each[T, R](work: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """In batches, since a thread takes longer to pick up a small tensor than to deal with it."""
    batches = batched(tasks, len(tasks) // _BATCHES + 1, strict=False)
    with ThreadPoolExecutor(THREADS) as threads:
        return list(chain.from_iterable(threads.map(lambda batch: list(map(work, batch)), batches)))


def _chunks(start: int, stride: int, words: Words, size: int) -> Iterator[tuple[int, Words]]:
    rows, columns = words.shape
    height = max(size // max(columns, 1), 1)
    for row in range(0, rows, height):
        for column in range(0, columns, size):
            yield start + row * stride + column, words[row : row + height, column : column + size]


def _hash_sum(mixed: NDArray[np.uint32], words: Words) -> int:
    """`mixed` holds positions times their factor, and is used up."""
    mixed += words
    mixed ^= mixed >> 16
    mixed *= FIRST_FACTOR
    mixed ^= mixed >> 15
    mixed *= SECOND_FACTOR
    return int(mixed.sum(dtype=np.uint64))


def _digest(start: int, stride: int, words: Words, mask: int = 0) -> tuple[int, int]:
    digest, masked = 0, False
    offsets = _RUN_OFFSETS if len(words) == 1 else None
    for at, chunk in _chunks(start, stride, words, _CHUNK):
        rows, columns = chunk.shape
        if offsets is None:
            offsets = np.add.outer((np.arange(rows) * stride).astype(np.uint32), np.arange(columns, dtype=np.uint32))
            offsets *= POSITION_FACTOR
        digest += _hash_sum(offsets[:rows, :columns] + np.uint32(at * POSITION_FACTOR % 2**32), chunk)
        masked = masked or (mask != 0 and (chunk & mask).max() == mask)
    return digest, int(masked)


def _edit(edit: Edit, write: bool) -> int:
    region, values = edit.region, to_numpy(edit.values)
    words = to_numpy(region.words)
    if edit.index is None:
        return sum(_overwrite(*part, region.stride, write) for part in _rectangles(region, edit.first, values))
    index = edit.index.numpy().astype(np.intp)
    where: Any
    if len(words) == 1:
        words, where, position = words[0], index, index + region.start
    else:
        row = index // words.shape[1]
        column = index - row * words.shape[1]
        where, position = (row, column), region.start + row * region.stride + column
    old = words[where]
    if write:
        words[where] = old + values
        return 0
    mixed = position.astype(np.uint32) * np.uint32(POSITION_FACTOR)
    return _hash_sum(mixed.copy(), old + values) - _hash_sum(mixed, old)


def _rectangles(region: Region, first: int, values: Words) -> Iterator[tuple[int, Words, Words]]:
    """Splits a run of words into the rest of its first row, its whole rows, and the start of its last row."""
    words = to_numpy(region.words)
    columns = words.shape[1]
    while len(values):
        row, column = divmod(first, columns)
        width = min(columns - column, len(values))
        height = len(values) // columns if width == columns else 1
        old = words[row : row + height, column : column + width]
        yield region.start + row * region.stride + column, old, values[: old.size].reshape(old.shape)
        first, values = first + old.size, values[old.size :]


def _overwrite(start: int, old: Words, new: Words, stride: int, write: bool) -> int:
    if write:
        old[:] = new
        return 0
    return _digest(start, stride, new)[0] - _digest(start, stride, old)[0]
