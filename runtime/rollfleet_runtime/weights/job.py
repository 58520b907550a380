"""The program that `jobs` runs. It reads one job from stdin, and ends with the cause of a failure on stderr."""

import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
import torch

from rollfleet.errors import RollfleetError, StoreError, WeightsError
from rollfleet.weights.kernels.cpu import THREADS
from rollfleet.weights.pieces import Part, Piece, whole_pieces
from rollfleet.wire.weights import Block, Span
from rollfleet_runtime.weights.base_model import base_folder
from rollfleet_runtime.weights.export import write_checkpoint
from rollfleet_runtime.weights.host_copy import HostCopy
from rollfleet_runtime.weights.jobs import REFUSED, Job, Rewrite, Verify
from rollfleet_runtime.weights.proof import prove
from rollfleet_runtime.weights.records import Identity, Manifest
from rollfleet_runtime.weights.replica import Replica
from rollfleet_runtime.weights.staging_area import StagingArea
from rollfleet_runtime.weights.store import Store


def run(job: Job, output: IO[bytes]) -> None:
    store = Store(job.store)
    identity = store.identity()
    assert identity
    Path(job.scratch).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=job.scratch) as file:
        copy = HostCopy(identity.catalog, file.fileno())
    manifest = _rebuild(store, identity, copy, job)
    if isinstance(job.task, Rewrite):
        _rewrite(store, copy, manifest, job.task)
    elif not isinstance(job.task, Verify):
        write_checkpoint(store, identity, copy, manifest.adapter, job.scratch, output)


def _rebuild(store: Store, identity: Identity, copy: HostCopy, job: Job) -> Manifest:
    needs_base = not job.steps[0].whole if job.steps else not (isinstance(job.task, Verify) and job.task.whole)
    if needs_base:
        copy.load(base_folder(identity.model, identity.revision))
    replica = Replica(identity.catalog, copy.regions(), StagingArea(torch.device("cpu")))
    manifest = Manifest(digests=identity.digests or [])

    def apply(uploads: list[str]) -> None:
        nonlocal manifest
        for upload in uploads:
            manifest = store.manifest(upload)
            replica.replay(manifest.blocks, partial(store.block, upload))
        prove(identity.catalog, zip(replica.shards, replica.measure(), strict=True), manifest.digests)

    try:
        if job.steps or needs_base:
            apply([step.upload for step in job.steps])
    except WeightsError as error:
        raise StoreError(f"the store is damaged, or {identity.model} has changed: {error}") from error
    if isinstance(job.task, Verify):
        apply([job.task.upload])
    return manifest


def _rewrite(store: Store, copy: HostCopy, manifest: Manifest, task: Rewrite) -> None:
    def write(number: int, piece: Piece) -> Block:
        payload, spans, _ = piece()
        store.add_block(task.upload, str(number), payload)
        return Block(str(number), len(payload), spans, None)

    by_word_size: dict[int, list[Part]] = defaultdict(list)
    for place, name in enumerate(copy.tensors):
        if task.unless is None or task.unless[place] != manifest.digests[place]:
            words = copy.words(name)
            by_word_size[words.itemsize].append((Span(place, 0, len(words)), words))
    pieces = [piece for parts in by_word_size.values() for piece in whole_pieces(parts)]
    # Blocks are never overwritten, so those of an attempt that was cut short must go first.
    store.delete_upload(task.upload)
    with ThreadPoolExecutor(THREADS) as threads:
        blocks = list(threads.map(write, range(len(pieces)), pieces))
    store.set_manifest(task.upload, msgspec.structs.replace(manifest, blocks=blocks))


def main() -> None:
    # Libraries print, and stdout may be carrying a checkpoint.
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        try:
            run(msgspec.json.decode(sys.stdin.buffer.read(), type=Job), output)
        except (RollfleetError, OSError) as error:
            print(" ".join(str(error).split()), file=sys.stderr, flush=True)
            sys.exit(REFUSED if isinstance(error, WeightsError) else 1)


if __name__ == "__main__":
    main()
