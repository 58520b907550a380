"""Cuts what is to be sent into blocks. A piece does its work when it is called, on a worker thread."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from rollfleet.weights import codec
from rollfleet.weights.regions import to_numpy
from rollfleet.wire.weights import MAX_BLOCK_CHANGES, MAX_WHOLE_BLOCK_BYTES, Span


class Encoded(NamedTuple):
    payload: bytes
    spans: tuple[Span, ...] = ()
    changes: int | None = None


Piece = Callable[[], Encoded]
Part = tuple[Span, torch.Tensor]
"""A span and its words."""


def cut_spans(spans: Sequence[Span], low: int, high: int) -> tuple[Span, ...]:
    """The part of spans, laid end to end, from word `low` up to word `high`."""
    kept = []
    offset = 0
    for span in spans:
        first, last = max(low - offset, 0), min(high - offset, span.count)
        if first < last:
            kept.append(Span(span.tensor, span.start + first, last - first))
        offset += span.count
    return tuple(kept)


def whole_pieces(parts: Iterable[Part]) -> Iterator[Piece]:
    """Packs parts of one word size and device. They must be fully written, and stay so until the pieces have run."""
    block: list[Part] = []
    room = MAX_WHOLE_BLOCK_BYTES
    for span, words in parts:
        done = 0
        while done < span.count:
            count = min(span.count - done, room // words.itemsize)
            block.append((Span(span.tensor, span.start + done, count), words[done : done + count]))
            done, room = done + count, room - count * words.itemsize
            if room < words.itemsize:
                yield partial(_encode_whole, block)
                block, room = [], MAX_WHOLE_BLOCK_BYTES
    if block:
        yield partial(_encode_whole, block)


def _encode_whole(block: Sequence[Part]) -> Encoded:
    spans, parts = zip(*block, strict=True)
    # On the trainer's stream, the copy would wait behind its next step.
    with torch.cuda.stream(torch.cuda.Stream(parts[0].device)) if parts[0].is_cuda else nullcontext():
        values = [to_numpy(words.cpu()) for words in parts]
    return Encoded(codec.encode_whole(np.concatenate(values) if len(values) > 1 else values[0]), spans)


def sparse_pieces(spans: Sequence[Span], index: torch.Tensor, steps: torch.Tensor) -> Iterator[Piece]:
    copied = torch.cuda.Event(blocking=True) if index.is_cuda else None
    stream = torch.cuda.current_stream(index.device) if index.is_cuda else None
    index, steps = index.to("cpu", non_blocking=True), steps.to("cpu", non_blocking=True)
    if copied:
        copied.record(stream)
    count = len(index)

    def encode(first: int, last: int) -> Encoded:
        if copied:
            copied.synchronize()
        positions = index.numpy()[first:last]
        low, high = int(positions[0]), int(positions[-1]) + 1
        payload = codec.encode_changes(positions - np.int32(low), to_numpy(steps)[first:last])
        return Encoded(payload, cut_spans(spans, low, high), last - first)

    blocks = -(-count // MAX_BLOCK_CHANGES)
    return (partial(encode, count * block // blocks, count * (block + 1) // blocks) for block in range(blocks))
