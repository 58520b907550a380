"""Rebuilds a stored version a part at a time, so that every delta goes over memory that is already in use."""

import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from rollfleet.errors import StoreError, WeightsError
from rollfleet.weights.sources.folder import checkpoint_tensors
from rollfleet_runtime.weights.base_model import base_folder
from rollfleet_runtime.weights.host_copy import HostCopy, map_room
from rollfleet_runtime.weights.proof import prove
from rollfleet_runtime.weights.records import Manifest
from rollfleet_runtime.weights.replica import Replica
from rollfleet_runtime.weights.staging_area import StagingArea
from rollfleet_runtime.weights.store import Store

_PART_BYTES = 512 << 20


class Rebuild:
    def __init__(self, store: Store, uploads: list[str], from_base: bool, scratch: Path) -> None:
        """The version that `uploads` lead to, from version 0 or from nothing."""
        identity = store.identity()
        assert identity
        self.store = store
        self.identity = identity
        self.scratch = scratch
        scratch.mkdir(parents=True, exist_ok=True)
        self._base = checkpoint_tensors(base_folder(identity.model, identity.revision)) if from_base else None
        self._steps = {upload: store.manifest(upload) for upload in uploads}
        self.manifest = self._steps[uploads[-1]] if uploads else Manifest(digests=identity.digests or [])
        # In the trainer's order, few of its blocks reach into two parts and are decoded twice.
        sent = (span.tensor for step in reversed(self._steps.values()) for block in step.blocks for span in block.spans)
        specs = identity.catalog.tensors
        self.places = in_parts({place: specs[place].nbytes for place in chain(sent, range(len(specs)))}.items())

    def parts(self, candidate: str | None = None) -> Iterator[HostCopy]:
        """Each is proved, and lasts until the next. A `candidate` upload is applied last, and may be refused."""
        last = {candidate: self.store.manifest(candidate)} if candidate else {}
        catalog = self.identity.catalog
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            memory = map_room(catalog, self.places, file.fileno())
        for places in self.places:
            part = HostCopy(catalog, places, memory)
            if self._base is not None:
                part.load(self._base)
            replica = Replica(catalog, part.regions(), StagingArea(torch.device("cpu")))
            try:
                if self._steps or self._base is not None:
                    self._apply(replica, places, self._steps, self.manifest)
            except WeightsError as error:
                raise StoreError(f"the store is damaged, or {self.identity.model} has changed: {error}") from error
            if candidate:
                self._apply(replica, places, last, last[candidate])
            yield part

    def _apply(self, replica: Replica, places: list[int], steps: dict[str, Manifest], goal: Manifest) -> None:
        for upload, manifest in steps.items():
            replica.replay(manifest.blocks, partial(self.store.block, upload))
        prove(self.identity.catalog, zip(replica.shards, replica.measure(), strict=True), goal.digests, places)


def in_parts[T](sizes: Iterable[tuple[T, int]]) -> list[list[T]]:
    """A tensor that is larger than a part has one to itself."""
    parts: list[list[T]] = []
    filled = 0
    for tensor, size in sizes:
        if not parts or (filled and size and filled + size > _PART_BYTES):
            parts.append([])
            filled = 0
        parts[-1].append(tensor)
        filled += size
    return parts
