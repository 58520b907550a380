"""A whole model in checkpoint layout, in one mapped file, which processes can share and the kernel can page out."""

import mmap
import os
from itertools import accumulate
from pathlib import Path

import torch

from rollfleet.errors import StoreError
from rollfleet.weights.regions import Region, as_words, bounded
from rollfleet.weights.sources.folder import checkpoint_tensors, read_checkpoint
from rollfleet.wire.weights import Catalog

_ALIGNMENT = 64


class HostCopy:
    def __init__(self, catalog: Catalog, descriptor: int) -> None:
        offsets = [0, *accumulate(-(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT for spec in catalog.tensors)]
        # Otherwise a lack of space would show as a bus error.
        os.posix_fallocate(descriptor, 0, offsets[-1])
        self.memory = torch.frombuffer(mmap.mmap(descriptor, offsets[-1]), dtype=torch.uint8)
        self.tensors = {
            spec.name: self.memory[offset : offset + spec.nbytes].view(getattr(torch, spec.dtype)).view(spec.shape)
            for spec, offset in zip(catalog.tensors, offsets, strict=False)
        }

    def load(self, folder: Path) -> None:
        files = checkpoint_tensors(folder)
        if missing := self.tensors.keys() - files.keys():
            raise StoreError(f"{folder} lacks {min(missing)}, which the weight store has")
        for name, tensor in read_checkpoint({name: files[name] for name in self.tensors}):
            self.tensors[name].copy_(tensor)

    def words(self, name: str) -> torch.Tensor:
        return as_words(self.tensors[name].view(-1))

    def regions(self) -> list[Region]:
        flat = (Region.flat(place, 0, self.words(name)) for place, name in enumerate(self.tensors))
        return [part for region in flat if region.words.numel() for part in bounded(region)]
