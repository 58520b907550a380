"""Weights in memory, a rank's shards or a host copy, and how blocks get into them.

Staging only reads the weights: it works out the digests that they would have. `commit` writes, then measures.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, batched, chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollfleet.weights import codec
from rollfleet.weights.codec import Words
from rollfleet.weights.kernels import kernels_for
from rollfleet.weights.kernels.cpu import THREADS
from rollfleet.weights.regions import Edit, Region
from rollfleet.wire.weights import DIGEST_MODULUS, Block, Catalog, Span
from rollfleet_runtime.weights.staging_area import StagingArea

Fetch = Callable[[str], bytes]

_REPLAY_BATCH = 16


@dataclass
class Staged:
    write: Callable[[bool], object]
    digests: list[int]


class Replica:
    def __init__(self, catalog: Catalog, regions: Sequence[Region], area: StagingArea, threads: int = THREADS) -> None:
        codec.reuse_freed_buffers()
        self.regions = regions
        self.shards = [region.shard for region in regions]
        self._catalog = catalog
        self._area = area
        self._kernels = kernels_for(area.device)
        self._stream = torch.cuda.Stream(area.device) if area.device.type == "cuda" else None
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="stage")
        self._by_tensor: dict[int, list[Region]] = defaultdict(list)
        for region in regions:
            self._by_tensor[region.tensor].append(region)
        self._digester = self._kernels.digester(regions)
        self._digests: list[int] = []
        self._compile()

    def stage(self, blocks: Sequence[Block], fetch: Fetch, cancelled: threading.Event | None = None) -> Staged:
        """Replaces whatever was staged before."""
        edits = self._edits(self._wanted(blocks), fetch, cancelled)
        digests = dict(zip(map(id, self.regions), self._digests or self.measure(), strict=True))
        with self._side_stream():
            editor = self._kernels.editor(edits)
            for edit, change in zip(edits, editor(False).tolist(), strict=True):
                digests[id(edit.region)] += change
        return Staged(editor, [digest % DIGEST_MODULUS for digest in digests.values()])

    def commit(self, staged: Staged) -> None:
        staged.write(True)
        for region, found, expected in zip(self.regions, self.measure(), staged.digests, strict=True):
            if found != expected:
                raise RuntimeError(f"{self._catalog.tensors[region.tensor].name} is corrupt in memory")

    def replay(self, blocks: Sequence[Block], fetch: Fetch) -> None:
        """Writes blocks as they come, in little memory. For weights that nothing is sampled from."""
        self._digests = []
        for batch in batched(self._wanted(blocks), _REPLAY_BATCH, strict=False):
            edits = self._edits(batch, fetch)
            with self._side_stream():
                self._kernels.editor(edits)(True).tolist()

    def measure(self) -> list[int]:
        self._digests = [digest % DIGEST_MODULUS for digest in self._digester()[:, 0].tolist()]
        return self._digests

    def _compile(self) -> None:
        """Adds zero to a word of each size, so that no kernel is compiled while generation is paused."""
        regions = {region.words.itemsize: region for region in self.regions}.values()
        edits = [Edit(r, r.words.new_zeros(1), r.words.new_zeros(1, dtype=torch.int32)) for r in regions]
        for write in (False, True):
            self._kernels.editor(edits)(write).tolist()

    def _side_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _wanted(self, blocks: Sequence[Block]) -> list[Block]:
        return [block for block in blocks if any(span.tensor in self._by_tensor for span in block.spans)]

    def _edits(self, blocks: Sequence[Block], fetch: Fetch, cancelled: threading.Event | None = None) -> list[Edit]:
        failed = threading.Event()

        def decode(block: Block) -> list[Edit]:
            if cancelled and cancelled.is_set():
                raise CancelledError
            if failed.is_set():
                return []
            try:
                with self._side_stream():
                    return self._decode(block, fetch(block.name))
            except BaseException:
                failed.set()
                raise

        self._area.clear()
        decoding = [self._threads.submit(decode, block) for block in blocks]
        # All must have ended before an error is raised, or they would write into the next update's staging area.
        wait(decoding)
        return list(chain.from_iterable(future.result() for future in decoding))

    def _decode(self, block: Block, payload: bytes) -> list[Edit]:
        word_bytes = self._catalog.tensors[block.spans[0].tensor].word_bytes
        offsets = [0, *accumulate(span.count for span in block.spans)]
        if block.changes is None:
            return self._overwrites(block.spans, offsets, codec.decode_whole(payload, offsets[-1], word_bytes))
        return self._steps(block.spans, offsets, *codec.decode_changes(payload, block.changes, offsets[-1], word_bytes))

    def _overwrites(self, spans: Sequence[Span], offsets: list[int], words: Words) -> list[Edit]:
        cuts = [
            (region, *region.cut(span.start, words[offset : offset + span.count]))
            for span, offset in zip(spans, offsets, strict=False)
            for region in self._by_tensor.get(span.tensor, ())
        ]
        cuts = [cut for cut in cuts if len(cut[2])]
        values = self._area.place([cut[2] for cut in cuts])
        return [Edit(region, placed, first=first) for (region, first, _), placed in zip(cuts, values, strict=True)]

    def _steps(self, spans: Sequence[Span], offsets: list[int], index: NDArray[np.int32], steps: Words) -> list[Edit]:
        bounds = pairwise(index.searchsorted(np.array(offsets, np.int32)).tolist())
        chosen = []
        for span, offset, (low, high) in zip(spans, offsets, bounds, strict=False):
            for region in self._by_tensor.get(span.tensor, ()) if low < high else ():
                held, held_steps = region.select(span.start - offset, index[low:high], steps[low:high])
                if len(held):
                    chosen.append((region, held_steps, held))
        values = self._area.place([choice[1] for choice in chosen])
        indices = self._area.place([choice[2] for choice in chosen])
        return [Edit(choice[0], value, at) for choice, value, at in zip(chosen, values, indices, strict=True)]
