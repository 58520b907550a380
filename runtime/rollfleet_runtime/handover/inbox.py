"""The receiver's end of the bucket. Nothing that the trainer says is trusted."""

import math
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from rollfleet.errors import InvalidRequestError, WeightsError
from rollfleet.weights.handover import protocol
from rollfleet.weights.handover.buckets import Bucket, export_gpu_bucket, map_shared_memory, shared_memory
from rollfleet.weights.handover.protocol import Link, Piece


class Inbox:
    """Beside the bucket, it holds one tensor of at most `max_elements`."""

    def __init__(self, link: Link, max_elements: int, slot_bytes: int) -> None:
        self._link = link
        self._max_elements = max_elements
        self._slot_bytes = slot_bytes
        self._bucket: Bucket | None = None
        self._unfinished: Iterator[tuple[Piece, Tensor]] = iter(())

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Asks for all the trainer's tensors. One that fits in a slot is not copied again."""
        self.skip_rest()
        self._link.send(protocol.Want())
        self._unfinished = pieces = self._pieces()
        for piece, data in pieces:
            dtype = getattr(torch, piece.dtype)
            if math.prod(max(1, length) for length in piece.shape) > self._max_elements:
                raise WeightsError(f"{piece.name} has shape {piece.shape}, which is larger than any served tensor")
            size = math.prod(piece.shape) * dtype.itemsize
            whole = data if len(data) == size else _joined(piece, data, pieces, size)
            yield piece.name, whole.view(dtype).view(piece.shape)

    def skip_rest(self) -> None:
        """Reads past tensors that nobody wants any more, so that the trainer can hear why."""
        for _ in self._unfinished:
            pass

    def close(self) -> None:
        if self._bucket:
            self._bucket.close()

    def _pieces(self) -> Iterator[tuple[Piece, Tensor]]:
        while True:
            match self._link.receive(protocol.Open | protocol.Filled | protocol.End):
                case protocol.End():
                    return
                case protocol.Open(gpu) if self._bucket is None:
                    self._open(gpu)
                case protocol.Filled(slot, pieces) if self._bucket:
                    for piece in pieces:
                        if piece.offset + piece.size > self._slot_bytes:
                            raise InvalidRequestError(f"a piece of {piece.name} lies outside the bucket")
                        yield piece, self._bucket.slots[slot, piece.offset : piece.offset + piece.size]
                    self._bucket.settle()
                    self._link.send(protocol.Freed())
                case _:
                    raise InvalidRequestError("the bucket must be opened once, before it is filled")

    def _open(self, gpu: str | None) -> None:
        if gpu is not None:
            self._bucket, handle = export_gpu_bucket(gpu, self._slot_bytes)
            self._link.send(protocol.Opened(self._slot_bytes, handle))
            return
        descriptor = shared_memory(self._slot_bytes)
        try:
            self._bucket = map_shared_memory(descriptor)
            self._link.send(protocol.Opened(self._slot_bytes, b""), [descriptor])
        finally:
            os.close(descriptor)


def _joined(first: Piece, data: Tensor, rest: Iterator[tuple[Piece, Tensor]], size: int) -> Tensor:
    whole = data.new_empty(size)
    piece: Piece | None = first
    filled = 0
    while piece and piece.name == first.name and 0 < len(data) <= size - filled:
        whole[filled : filled + len(data)].copy_(data)
        filled += len(data)
        if filled == size:
            return whole
        piece, data = next(rest, (None, data))
    raise WeightsError(f"the pieces of {first.name} do not add up to its shape {first.shape}")
