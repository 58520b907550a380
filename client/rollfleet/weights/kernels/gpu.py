"""The kernels in Triton. One launch covers a whole model: each program finds its region in a table of addresses.

An edit's values may lie in pinned host memory, which the device reads in place.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl

from rollfleet.weights import kernels
from rollfleet.weights.regions import Edit, Region

_WORDS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32}
_POSITION_FACTOR = tl.constexpr(kernels.POSITION_FACTOR)
_FIRST_FACTOR = tl.constexpr(kernels.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(kernels.SECOND_FACTOR)
_CHANGES_TILE = 1024
# The columns of a table.
_END, _OUTPUT, _COUNT, _ADDRESS, _ROW_STEP, _COLUMN_STEP, _COLUMNS, _START, _STRIDE = map(tl.constexpr, range(9))
_MASK = _VALUES = tl.constexpr(9)
_INDEX, _FIRST, _WIDTH = map(tl.constexpr, range(10, 13))


def digester(regions: Sequence[Region], masks: Sequence[int] | None = None) -> Callable[[], torch.Tensor]:
    rows = [(region, region.words.numel(), masks[at] if masks else 0, 0, 0) for at, region in enumerate(regions)]
    launch = _launcher(_digest, rows, tile=1 << 16)
    return lambda: launch(MASKED=masks is not None, BLOCK=1024, num_warps=4)


def editor(edits: Sequence[Edit]) -> Callable[[bool], torch.Tensor]:
    rows = [
        (e.region, len(e.values), e.values.data_ptr(), 0 if e.index is None else e.index.data_ptr(), e.first)
        for e in edits
    ]
    launch = _launcher(_edit, rows, tile=1 << 13)
    launch.edits = edits  # type: ignore[attr-defined]  # The table holds only addresses, which keep nothing alive.
    return lambda write: launch(WRITE=write, BLOCK=512, num_warps=4)[:, 0]


def changes(new: torch.Tensor, old: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    tiles = triton.cdiv(len(new), _CHANGES_TILE)
    ends = torch.empty(tiles, dtype=torch.int32, device=new.device)
    with torch.cuda.device_of(new):
        _changes[(tiles,)](new, old, len(new), ends, ends, new, GATHER=False, TILE=_CHANGES_TILE)
        count = int(ends.cumsum_(0)[-1])
        if count > most:
            return None
        index, steps = ends.new_empty(count), new.new_empty(count)
        _changes[(tiles,)](new, old, len(new), ends, index, steps, GATHER=True, TILE=_CHANGES_TILE)
    return index, steps


def _launcher(kernel: Any, rows: Sequence[tuple[Region, int, int, int, int]], tile: int) -> Callable[..., torch.Tensor]:
    device = rows[0][0].words.device if rows else torch.device("cpu")
    by_size: dict[int, list[tuple[int, ...]]] = {}
    for output, (region, count, *extra) in enumerate(rows):
        words = region.words
        place = (words.data_ptr(), *words.stride(), words.shape[1], region.start, region.stride)
        by_size.setdefault(words.itemsize, []).append((output, count, *place, *extra))
    tables = []
    for size, group in by_size.items():
        ends = list(accumulate(-(-row[1] // tile) for row in group))
        table = torch.tensor([(end, *row) for end, row in zip(ends, group, strict=True)], device="cpu")
        tables.append((_WORDS[size], table.to(device, non_blocking=True), ends[-1]))

    def launch(**options: Any) -> torch.Tensor:
        sums = torch.zeros((len(rows), 2), dtype=torch.int64, device=device)
        with torch.cuda.device_of(sums):
            for word, table, tiles in tables:
                kernel[(tiles,)](table, len(table), sums, WORD=word, TILE=tile, **options)
        return sums

    return launch


@triton.jit
def _find(table, rows, TILE: tl.constexpr):
    """This program's row of the table, and the first item of its tile."""
    program = tl.program_id(0)
    low = program * 0
    high = rows - 1
    while low < high:
        middle = (low + high) // 2
        later = tl.load(table + middle * _WIDTH + _END) <= program
        low = tl.where(later, middle + 1, low)
        high = tl.where(later, high, middle)
    before = tl.load(table + (low - 1) * _WIDTH + _END, mask=low > 0, other=0)
    return table + low * _WIDTH, (program - before).to(tl.int32) * TILE


@triton.jit
def _hash(position, words):
    mixed = position * _POSITION_FACTOR + words.to(tl.uint32)
    mixed = (mixed ^ (mixed >> 16)) * _FIRST_FACTOR
    return ((mixed ^ (mixed >> 15)) * _SECOND_FACTOR).to(tl.int64)


@triton.jit
def _locate(row, index, WORD: tl.constexpr):
    """The addresses of some of a region's words, and their positions in the tensor."""
    columns = tl.load(row + _COLUMNS).to(tl.uint32)
    down = index.to(tl.uint32) // columns
    across = index.to(tl.uint32) - down * columns
    offset = down.to(tl.int64) * tl.load(row + _ROW_STEP) + across.to(tl.int64) * tl.load(row + _COLUMN_STEP)
    position = tl.load(row + _START).to(tl.uint32) + down * tl.load(row + _STRIDE).to(tl.uint32) + across
    return tl.load(row + _ADDRESS).to(tl.pointer_type(WORD)) + offset, position


@triton.jit(do_not_specialize=["rows"])
def _digest(table, rows, sums, WORD: tl.constexpr, TILE: tl.constexpr, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    row, first = _find(table, rows, TILE)
    count = tl.load(row + _COUNT).to(tl.int32)
    columns = tl.load(row + _COLUMNS)
    address = tl.load(row + _ADDRESS)
    mask = tl.load(row + _MASK).to(tl.uint32)
    digest = tl.zeros([BLOCK], tl.int64)
    highest = tl.zeros([BLOCK], tl.uint32)
    packed = (tl.load(row + _COLUMN_STEP) == 1) & ((columns == count) | (tl.load(row + _ROW_STEP) == columns))
    if packed & (address % 16 == 0) & (first + TILE <= count):
        # Nearly every tile: wide loads, with no bounds to check.
        base = tl.multiple_of(address.to(tl.pointer_type(WORD)), 16)
        start = tl.load(row + _START).to(tl.uint32)
        for step in range(0, TILE, BLOCK):
            index = first + step + tl.arange(0, BLOCK)
            words = tl.load(base + index).to(tl.uint32)
            position = start + index.to(tl.uint32)
            if columns != count:
                _, position = _locate(row, index, WORD)
            digest += _hash(position, words)
            if MASKED:
                highest = tl.maximum(highest, words & mask)
    else:
        for at in range(first, tl.minimum(first + TILE, count), BLOCK):
            index = at + tl.arange(0, BLOCK)
            addresses, position = _locate(row, index, WORD)
            words = tl.load(addresses, mask=index < count, other=0).to(tl.uint32)
            digest += tl.where(index < count, _hash(position, words), 0)
            if MASKED:
                highest = tl.maximum(highest, words & mask)
    output = sums + 2 * tl.load(row + _OUTPUT)
    tl.atomic_add(output, tl.sum(digest), sem="relaxed")
    if MASKED:
        tl.store(output + 1, 1, mask=(mask != 0) & (tl.max(highest) == mask))


@triton.jit(do_not_specialize=["rows"])
def _edit(table, rows, sums, WORD: tl.constexpr, TILE: tl.constexpr, WRITE: tl.constexpr, BLOCK: tl.constexpr):
    row, first = _find(table, rows, TILE)
    count = tl.load(row + _COUNT).to(tl.int32)
    sparse = tl.load(row + _INDEX) != 0
    indices = tl.load(row + _INDEX).to(tl.pointer_type(tl.int32))
    values = tl.load(row + _VALUES).to(tl.pointer_type(WORD))
    origin = tl.load(row + _FIRST).to(tl.int32)
    change = tl.zeros([BLOCK], tl.int64)
    for at in range(first, tl.minimum(first + TILE, count), BLOCK):
        item = at + tl.arange(0, BLOCK)
        live = item < count
        index = tl.where(sparse, tl.load(indices + item, mask=live & sparse, other=0), origin + item)
        addresses, position = _locate(row, index, WORD)
        value = tl.load(values + item, mask=live, other=0)
        if WRITE:
            tl.store(addresses, (tl.load(addresses, mask=live & sparse, other=0) + value).to(WORD), mask=live)
        else:
            old = tl.load(addresses, mask=live, other=0)
            new = tl.where(sparse, (old + value).to(WORD), value)
            change += tl.where(live, _hash(position, new) - _hash(position, old), 0)
    if not WRITE:
        tl.atomic_add(sums + 2 * tl.load(row + _OUTPUT), tl.sum(change), sem="relaxed")


@triton.jit
def _changes(new, old, count, ends, index, steps, GATHER: tl.constexpr, TILE: tl.constexpr):
    """First counts each tile's changes into `ends`. Once those are summed, it gathers the changes in order."""
    tile = tl.program_id(0)
    at = tile * TILE + tl.arange(0, TILE)
    step = tl.load(new + at, mask=at < count, other=0) - tl.load(old + at, mask=at < count, other=0)
    changed = step != 0
    if GATHER:
        slot = tl.load(ends + tile - 1, mask=tile > 0, other=0) + tl.cumsum(changed.to(tl.int32)) - 1
        tl.store(index + slot, at, mask=changed)
        tl.store(steps + slot, step, mask=changed)
    else:
        tl.store(ends + tile, tl.sum(changed.to(tl.int32)))
