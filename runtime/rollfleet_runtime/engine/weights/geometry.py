"""From traced copies to the regions that the kernels work on."""

from collections.abc import Iterator
from itertools import product
from math import prod

import torch

from rollfleet.weights.regions import Region, as_words, bounded
from rollfleet.wire.weights import Catalog
from rollfleet_runtime.engine.weights.tracing import Copy, Trace

_MOST_REGIONS_A_COPY = 4096


class NotPatchableError(Exception):
    pass


def regions_of(trace: Trace, catalog: Catalog, device: torch.device) -> list[Region]:
    if trace.doubt:
        raise NotPatchableError(trace.doubt)
    places = {spec.name: place for place, spec in enumerate(catalog.tensors)}
    regions = {}
    for name, copies in trace.copies.items():
        place = places[catalog.tied.get(name, name)]
        dtype = getattr(torch, catalog.tensors[place].dtype)
        for copy in copies:
            if copy.destination.dtype != dtype or dtype.itemsize > 4 or copy.destination.device != device:
                raise NotPatchableError(f"{name} is held as {copy.destination.dtype} on {copy.destination.device}")
            for region in _regions(name, place, copy):
                # A loader may copy the same words to the same place twice. A step must be added once.
                regions[region.shard, region.words.data_ptr(), region.words.stride()] = region
    return list(regions.values())


def _regions(name: str, place: int, copy: Copy) -> Iterator[Region]:
    source, words = copy.source, as_words(copy.destination)
    if not words.numel():
        return
    source = source.expand(words.shape) if source.numel() > 1 or words.numel() > 1 else source.reshape(words.shape)
    *outer, rows, columns = _axes(source, words)
    spreads = (rows[0] > 1 and rows[1] < columns[0]) or any(step == 0 for _, step, _ in outer)
    if spreads or prod(size for size, _, _ in outer) > _MOST_REGIONS_A_COPY:
        raise NotPatchableError(f"{name} is broadcast or scattered as it is loaded")
    for index in product(*(range(size) for size, _, _ in outer)):
        start = source.storage_offset() + sum(at * axis[1] for at, axis in zip(index, outer, strict=True))
        offset = words.storage_offset() + sum(at * axis[2] for at, axis in zip(index, outer, strict=True))
        view = words.as_strided((rows[0], columns[0]), (rows[2], columns[2]), offset)
        yield from bounded(Region(place, int(start), rows[1], view))


def _axes(source: torch.Tensor, words: torch.Tensor) -> list[tuple[int, int, int]]:
    """At least two of (size, step in the source, step in memory), outermost first. The last steps by one word."""
    axes = [(1, 1, 1)]
    every = zip(words.shape, source.stride(), words.stride(), strict=True)
    for size, step, memory_step in sorted((axis for axis in every if axis[0] > 1), key=lambda axis: axis[1]):
        inner_size, inner_step, inner_memory_step = axes[0]
        if axes == [(1, 1, 1)] and step == 1:
            axes[0] = (size, step, memory_step)
        elif (step, memory_step) == (inner_size * inner_step, inner_size * inner_memory_step):
            axes[0] = (size * inner_size, inner_step, inner_memory_step)
        else:
            axes.insert(0, (size, step, memory_step))
    return axes if len(axes) > 1 else [(1, axes[0][0], 0), *axes]
