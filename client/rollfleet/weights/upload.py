"""Encodes pieces on worker threads, and sends them."""

import asyncio
import threading
from collections import deque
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
# Pieces held back during a scan, of up to 8 MiB each.
_BACKLOG = 512
_IN_FLIGHT = 24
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
        self._waiting: deque[Piece] = deque()
        self._encoders = threading.Semaphore(_IN_FLIGHT)
        self._connections = asyncio.Semaphore(_CONNECTIONS)

    def send(self, piece: Piece) -> None:
        """Pieces wait for `finish` while they can: threads at work slow a scan several times over."""
        self._waiting.append(piece)
        if len(self._waiting) > _BACKLOG:
            self._start(self._waiting.popleft())

    def finish(self, pieces: Iterable[Piece]) -> list[Block]:
        """Sends these pieces too, only as fast as the network takes them, and waits for all."""
        self._waiting.extend(pieces)
        in_flight = threading.Semaphore(_IN_FLIGHT)
        total = len(self._sent) + len(self._waiting)
        with TransferProgress("Publishing weights", total, shown=self._rank == 0) as progress:
            for sent in self._sent:
                sent.add_done_callback(lambda _: progress.advance())
            while self._waiting:
                in_flight.acquire()
                sent = self._start(self._waiting.popleft())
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
            self._waiting.clear()
            wait(self._sent, _ABANDON_S)
            for sent in self._sent:
                sent.cancel()
            if self._sent:
                with suppress(RollfleetError):
                    self._transport.run(self._transport.request("DELETE", self._path, timeout=_ABANDON_S))
            raise

    def _start(self, piece: Piece) -> Future[Block]:
        """Waits for a thread if it must, but never for the network."""
        if self._failure:
            raise self._failure
        self._encoders.acquire()
        encoding = self._threads.submit(piece)
        encoding.add_done_callback(lambda _: self._encoders.release())
        self._sent.append(self._transport.submit(self._put(f"{self._rank}-{len(self._sent)}", encoding)))
        return self._sent[-1]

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
