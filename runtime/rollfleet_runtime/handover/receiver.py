"""Serves one trainer until it leaves. It keeps the publisher's snapshot, so the trainer's process need not."""

import hmac
import math
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any

from rollfleet.errors import RollfleetError, UnavailableError
from rollfleet.transport import DEFAULT_TIMEOUT_S, Transport
from rollfleet.weights import api
from rollfleet.weights.handover import protocol
from rollfleet.weights.handover.protocol import Invitation, Link
from rollfleet.weights.publisher import Publisher
from rollfleet.weights.sources import Source
from rollfleet.wire.failure import Failure
from rollfleet_runtime.handover.inbox import Inbox

ARRIVAL_S = 60.0
HELLO_S = 2.0


class Door:
    """A socket that lets in only the trainer that was invited."""

    def __init__(self) -> None:
        self.invitation = Invitation(f"rollfleet-{secrets.token_hex(16)}", secrets.token_hex(32))
        self._listener = protocol.unix_socket()
        self._listener.bind(self.invitation.address)
        self._listener.listen()

    def admit(self, patience: float = ARRIVAL_S) -> Link:
        deadline = time.monotonic() + patience
        with self._listener, suppress(TimeoutError):
            while (left := deadline - time.monotonic()) > 0:
                self._listener.settimeout(left)
                link = Link(self._listener.accept()[0], "the trainer")
                link.connection.settimeout(HELLO_S)
                with suppress(RollfleetError):
                    if hmac.compare_digest(link.receive(protocol.Hello).secret, self.invitation.secret.encode()):
                        return link
                link.connection.close()
        raise UnavailableError(f"no trainer connected in {patience:g} s")


def receive_for_fleet(link: Link, url: str, token: str) -> None:
    with closing(Transport(url, token)) as transport, closing(Publisher(transport)) as publisher:
        largest = max(math.prod(spec.shape) for spec in transport.run(api.tensors(transport)))
        receive(link, Inbox(link, largest, protocol.SLOT_BYTES), publisher.publish)


def receive(link: Link, inbox: Inbox, publish: Callable[[Source, Any], Future[int]]) -> None:
    with link.connection, closing(inbox), suppress(RollfleetError):
        while True:
            link.connection.settimeout(None)  # Between versions, the trainer takes as long as it likes.
            begin = link.receive(protocol.Begin)
            link.connection.settimeout(DEFAULT_TIMEOUT_S)
            try:
                published = publish(Source(inbox.tensors), begin.snapshot)
                inbox.skip_rest()
                link.send(protocol.Released())
                link.send(protocol.Published(published.result()))
            except Exception as error:
                inbox.skip_rest()
                known = (
                    error if isinstance(error, RollfleetError) else RollfleetError(f"the receiver failed: {error!r}")
                )
                link.send(protocol.Refused(Failure.of(known)))
