"""Encodes pieces on worker threads and sends each as soon as it is ready."""

import asyncio
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager, suppress

import msgspec

from rollfleet.errors import RollfleetError
from rollfleet.transport import Transport
from rollfleet.weights.pieces import Encoded, Piece
from rollfleet.weights.progress import TransferProgress
from rollfleet.wire.weights import Block, Published, Update

_CONNECTIONS = 8
# Pieces that may wait for a thread before the trainer is made to wait: up to 8 MiB each.
_BACKLOG = 256
_WHOLE_IN_FLIGHT = 32
_ABANDON_S = 5.0


class Upload:
    """One rank's part in an upload. Its methods block, so they must not run on the transport's loop."""

    def __init__(self, transport: Transport, threads: Executor, name: str, rank: int) -> None:
        self.name = name
        self._transport = transport
        self._threads = threads
        self._rank = rank
        self._path = f"/v1/weights/uploads/{name}"
        self._sent: list[Future[Block]] = []
        self._failure: BaseException | None = None
        self._backlog = threading.Semaphore(_BACKLOG)
        self._connections = asyncio.Semaphore(_CONNECTIONS)

    def send(self, piece: Piece) -> Future[Block]:
        """Waits for the CPU if it must, but never for the network."""
        if self._failure:
            raise self._failure
        self._backlog.acquire()
        encoding = self._threads.submit(piece)
        encoding.add_done_callback(lambda _: self._backlog.release())
        self._sent.append(self._transport.submit(self._put(f"{self._rank}-{len(self._sent)}", encoding)))
        return self._sent[-1]

    def finish(self, pieces: Iterable[Piece]) -> list[Block]:
        """Sends more pieces, only as fast as the network takes them, and waits for all."""
        pieces = list(pieces)
        in_flight = threading.Semaphore(_WHOLE_IN_FLIGHT)
        with TransferProgress("Publishing weights", len(self._sent) + len(pieces), shown=self._rank == 0) as progress:
            for sent in self._sent:
                sent.add_done_callback(lambda _: progress.advance())
            for piece in pieces:
                in_flight.acquire()
                sent = self.send(piece)
                sent.add_done_callback(lambda _: in_flight.release())
                sent.add_done_callback(lambda _: progress.advance())
            return [sent.result() for sent in self._sent]

    def commit(self, update: Update) -> Published:
        reply = self._transport.run(self._transport.request("POST", self._path, msgspec.json.encode(update)))
        return msgspec.json.decode(reply, type=Published)

    @contextmanager
    def abandoned_on_error(self) -> Iterator[None]:
        """Frees the store's space at once. If that fails, the gateway does it later."""
        try:
            yield
        except BaseException as error:
            self._failure = error
            wait(self._sent, _ABANDON_S)
            for sent in self._sent:
                sent.cancel()
            if self._sent:
                with suppress(RollfleetError):
                    self._transport.run(self._transport.request("DELETE", self._path, timeout=_ABANDON_S))
            raise

    async def _put(self, name: str, encoding: Future[Encoded]) -> Block:
        try:
            payload, spans, changes = await asyncio.wrap_future(encoding)
            async with self._connections:
                if self._failure:
                    raise self._failure
                await self._transport.request("PUT", f"{self._path}/{name}", payload)
        except Exception as error:
            self._failure = error
            raise
        return Block(name, len(payload), spans, changes)
