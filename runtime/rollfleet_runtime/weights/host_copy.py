"""Tensors in checkpoint layout, in one mapped file, which processes can share and the kernel can page out."""

import mmap
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Self

import torch

from rollfleet.errors import StoreError
from rollfleet.weights.regions import Region, as_words, bounded
from rollfleet.weights.sources.folder import read_checkpoint
from rollfleet.wire.weights import Catalog, TensorSpec

_ALIGNMENT = 64


class HostCopy:
    def __init__(self, catalog: Catalog, places: Sequence[int], memory: torch.Tensor) -> None:
        specs = [catalog.tensors[place] for place in places]
        self.places = places
        self.memory = memory
        self.tensors = {
            spec.name: memory[offset : offset + spec.nbytes].view(getattr(torch, spec.dtype)).view(spec.shape)
            for spec, offset in zip(specs, _offsets(specs), strict=False)
        }

    @classmethod
    def whole(cls, catalog: Catalog, descriptor: int) -> Self:
        places = range(len(catalog.tensors))
        return cls(catalog, places, map_room(catalog, [places], descriptor))

    def load(self, files: Mapping[str, Path]) -> None:
        if missing := self.tensors.keys() - files.keys():
            raise StoreError(f"the model's checkpoint lacks {min(missing)}, which the weight store has")
        for name, tensor in read_checkpoint({name: files[name] for name in self.tensors}):
            self.tensors[name].copy_(tensor)

    def words(self) -> dict[int, torch.Tensor]:
        """By each tensor's place in the catalog."""
        return dict(zip(self.places, (as_words(tensor.view(-1)) for tensor in self.tensors.values()), strict=True))

    def regions(self) -> list[Region]:
        flat = (Region.flat(place, 0, words) for place, words in self.words().items() if len(words))
        return [part for region in flat for part in bounded(region)]


def map_room(catalog: Catalog, parts: Iterable[Sequence[int]], descriptor: int) -> torch.Tensor:
    """Memory for any one of these lists of places."""
    size = max(_offsets(catalog.tensors[place] for place in places)[-1] for places in parts)
    # Otherwise a lack of space would show as a bus error.
    os.posix_fallocate(descriptor, 0, size)
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


def _offsets(specs: Iterable[TensorSpec]) -> list[int]:
    return [0, *accumulate(-(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT for spec in specs)]
