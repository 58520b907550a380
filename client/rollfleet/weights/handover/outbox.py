"""The trainer's end of the bucket."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args

import torch
from torch import Tensor

from rollfleet.errors import UnavailableError, WeightsError
from rollfleet.weights.handover import protocol
from rollfleet.weights.handover.buckets import Bucket, gpu_identity, import_gpu_bucket, map_shared_memory
from rollfleet.weights.handover.protocol import ALIGNMENT, MAX_NAME, MAX_PIECES, SLOTS, Invitation, Link, Piece


class Outbox:
    def __init__(self, invitation: Invitation, timeout: float) -> None:
        connection = protocol.unix_socket()
        connection.settimeout(timeout)
        try:
            connection.connect(invitation.address)
        except OSError as error:
            connection.close()
            raise UnavailableError(
                f"the receiver cannot be reached ({error}): a hand-over needs the trainer in the same network "
                "namespace as one of the fleet's nodes, which on Kubernetes means in the same pod"
            ) from error
        self.link = Link(connection, "the receiver")
        self.link.send(protocol.Hello(invitation.secret.encode()))
        self._bucket: Bucket | None = None
        self._pieces: list[Piece] = []
        self._slot = self._used = self._unread = 0

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Packs small tensors together, and cuts one that is larger than a slot."""
        for name, tensor in tensors:
            dtype: Any = str(tensor.dtype).removeprefix("torch.")
            if len(name.encode()) > MAX_NAME or dtype not in get_args(protocol.Dtype) or tensor.is_meta:
                raise WeightsError(f"{name[:MAX_NAME]} ({dtype}, on {tensor.device}) cannot be handed over")
            bucket = self._bucket = self._bucket or self._open(tensor.device)
            slot_bytes = bucket.slots.shape[1]
            for data in tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(slot_bytes):
                if self._used + len(data) > slot_bytes or len(self._pieces) == MAX_PIECES:
                    self._flush(bucket)
                self._wait_until_unread(SLOTS - 1)
                bucket.slots[self._slot, self._used : self._used + len(data)].copy_(data)
                self._pieces.append(Piece(name, dtype, tuple(tensor.shape), self._used, len(data)))
                self._used += -(-len(data) // ALIGNMENT) * ALIGNMENT
        if self._bucket and self._pieces:
            self._flush(self._bucket)
        self.link.send(protocol.End())
        self._wait_until_unread(0)

    def close(self) -> None:
        """The receiver ends, and drops an unfinished version."""
        if self._bucket:
            self._bucket.close()
            self._bucket = None
        with suppress(OSError):
            self.link.connection.shutdown(socket.SHUT_RDWR)  # Forked data loaders hold the socket too.
        self.link.connection.close()

    def _open(self, device: torch.device) -> Bucket:
        on_gpu = device.type == "cuda"
        self.link.send(protocol.Open(gpu_identity(device) if on_gpu else None))
        descriptors: list[int] = []
        reply = self.link.receive(protocol.Opened | protocol.Refused, descriptors)
        if isinstance(reply, protocol.Refused):
            raise reply.failure.error()
        if on_gpu:
            return import_gpu_bucket(reply.handle, device, reply.slot_bytes)
        try:
            return map_shared_memory(descriptors[0])
        finally:
            os.close(descriptors[0])

    def _flush(self, bucket: Bucket) -> None:
        bucket.settle()
        self.link.send(protocol.Filled(self._slot, self._pieces))
        self._pieces, self._used = [], 0
        self._slot = (self._slot + 1) % SLOTS
        self._unread += 1

    def _wait_until_unread(self, most: int) -> None:
        while self._unread > most:
            reply = self.link.receive(protocol.Freed | protocol.Refused)
            if isinstance(reply, protocol.Refused):
                raise reply.failure.error()
            self._unread -= 1
