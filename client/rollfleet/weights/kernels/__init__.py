"""The operations on weights, for each kind of device.

A region's digest is the sum of a 32-bit hash of each word's bits and of its position in the checkpoint tensor, so the
digests of distinct shards add up to the tensor's, whatever their layout. The hash is one-to-one in the bits: a single
wrong word always shows. It guards against faults, not against forgery.

Digests and edits are prepared first and run later, so that the run, which may hold up an engine, is short.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Protocol, cast

import torch

from rollfleet.weights.regions import Edit, Region, as_words, bounded
from rollfleet.wire.weights import DIGEST_MODULUS

POSITION_FACTOR = 0x9E3779B1
FIRST_FACTOR = 0x85EBCA6B
SECOND_FACTOR = 0xC2B2AE35


class Kernels(Protocol):
    def digester(self, regions: Sequence[Region], masks: Sequence[int] | None = None) -> Callable[[], torch.Tensor]:
        """Gives a row for each region: its digest, and whether any word has all the bits of a nonzero mask set."""

    def editor(self, edits: Sequence[Edit]) -> Callable[[bool], torch.Tensor]:
        """Called with True, it writes. With False, it gives what each edit would add to its region's digest."""

    def changes(self, new: torch.Tensor, old: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Where two flat buffers of words differ (int32), and by what steps. None if in more than `most` places."""


def kernels_for(device: torch.device) -> Kernels:
    return cast(Kernels, import_module(".gpu" if device.type == "cuda" else ".cpu", __name__))


def digest_of(tensor: torch.Tensor) -> int:
    if not tensor.numel():
        return 0
    regions = list(bounded(Region.flat(0, 0, as_words(tensor.reshape(-1)))))
    digests: list[int] = kernels_for(tensor.device).digester(regions)()[:, 0].tolist()
    return sum(digests) % DIGEST_MODULUS
