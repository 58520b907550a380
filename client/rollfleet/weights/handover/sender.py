"""Publishes by way of a receiver. Rank 0 hands over the whole model, a few tensors at a time; other ranks feed it."""

import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import msgspec

from rollfleet.errors import UnavailableError
from rollfleet.transport import Transport
from rollfleet.weights.handover import protocol
from rollfleet.weights.handover.outbox import Outbox
from rollfleet.weights.sources import Source
from rollfleet.weights.sources.together import by_all, by_first

Reply = protocol.Want | protocol.Released | protocol.Published | protocol.Refused


class Sender:
    """Keeps its receiver from one version to the next, and gets another if that has gone."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._outbox: Outbox | None = None

    def hand_over(self, source: Source, snapshot: str) -> Callable[[], int]:
        """Returns once the receiver has read every tensor. The result waits for the version, and must be called."""
        reply = by_first(source.team, partial(self._begin, snapshot))
        if isinstance(reply, protocol.Want):
            with self._closed_on_error():
                reply = by_all(source.team, partial(self._send, source))[0]
        _raise_if_refused(reply)

        def version() -> int:
            with self._closed_on_error():
                outcome = by_first(source.team, self._reply)
            _raise_if_refused(outcome)
            assert isinstance(outcome, protocol.Published)
            return outcome.version

        return version

    def close(self) -> None:
        outbox, self._outbox = self._outbox, None
        if outbox is not None:
            outbox.close()

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """Nobody knows how far the exchange got, so the next starts afresh."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _begin(self, snapshot: str) -> Reply | None:
        if self._outbox is not None:
            with suppress(UnavailableError), self._closed_on_error():
                self._outbox.link.send(protocol.Begin(snapshot))
                return self._reply()
        wanted = msgspec.json.encode(protocol.ReceiverWanted(socket.gethostname()))
        answer = self._transport.run(self._transport.request("POST", protocol.ROUTE, wanted))
        with self._closed_on_error():
            self._outbox = Outbox(msgspec.json.decode(answer, type=protocol.Invitation), self._transport.timeout)
            self._outbox.link.send(protocol.Begin(snapshot))
            return self._reply()

    def _send(self, source: Source) -> Reply | None:
        with closing(source.tensors()) as tensors:  # type: ignore[type-var]
            if self._outbox:
                self._outbox.send(tensors)
            else:
                next(tensors, None)  # It yields nothing here, but takes this rank's part in each gather.
        return self._reply()

    def _reply(self) -> Reply | None:
        reply: Reply | None = self._outbox.link.receive(Reply) if self._outbox else None
        return reply


def _raise_if_refused(reply: Reply | None) -> None:
    if isinstance(reply, protocol.Refused):
        raise reply.failure.error()
