"""The program that `jobs` runs. It reads one job from stdin, and ends with the cause of a failure on stderr."""

import os
import sys
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import IO

import msgspec

from rollfleet.errors import RollfleetError, WeightsError
from rollfleet.weights.kernels.cpu import THREADS
from rollfleet.weights.pieces import Part, Piece, whole_pieces
from rollfleet.wire.weights import Block, Span
from rollfleet_runtime.weights.export import write_checkpoint
from rollfleet_runtime.weights.jobs import REFUSED, Job, Rewrite, Verify
from rollfleet_runtime.weights.rebuild import Rebuild
from rollfleet_runtime.weights.store import Store


def run(job: Job, output: IO[bytes]) -> None:
    task = job.task
    from_base = not job.steps[0].whole if job.steps else not (isinstance(task, Verify) and task.whole)
    rebuild = Rebuild(Store(job.store), [step.upload for step in job.steps], from_base, Path(job.scratch))
    if isinstance(task, Verify):
        deque(rebuild.parts(candidate=task.upload), maxlen=0)
    elif isinstance(task, Rewrite):
        _rewrite(rebuild, task)
    else:
        write_checkpoint(rebuild, output)


def _rewrite(rebuild: Rebuild, task: Rewrite) -> None:
    store, manifest = rebuild.store, rebuild.manifest

    def write(number: int, piece: Piece) -> Block:
        payload, spans, _ = piece()
        store.add_block(task.upload, str(number), payload)
        return Block(str(number), len(payload), spans, None)

    # Blocks are never overwritten, so those of an attempt that was cut short must go first.
    store.delete_upload(task.upload)
    blocks: list[Block] = []
    with ThreadPoolExecutor(THREADS) as threads:
        for copy in rebuild.parts():
            by_word_size: dict[int, list[Part]] = defaultdict(list)
            for place, words in copy.words().items():
                if task.unless is None or task.unless[place] != manifest.digests[place]:
                    by_word_size[words.itemsize].append((Span(place, 0, len(words)), words))
            pieces = [piece for parts in by_word_size.values() for piece in whole_pieces(parts)]
            blocks += threads.map(write, count(len(blocks)), pieces)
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
