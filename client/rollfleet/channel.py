"""A WebSocket to the gateway, kept up through restarts.

A prompt stays in `_unanswered` until its one answer is taken, and each new connection submits those again. The
channel's key makes the gateway drop what an earlier connection left running, so nothing is lost or sampled twice over.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import aiohttp
import msgspec

from rollfleet.errors import InvalidRequestError, RollfleetError, UnavailableError
from rollfleet.loop_thread import CLOSED
from rollfleet.results import Group, read_group
from rollfleet.transport import CHECK_THE_URL, CONNECTION_ERRORS, Retries, Transport
from rollfleet.wire.limits import MAX_BODY_BYTES
from rollfleet.wire.samples import SAMPLES_PATH, TICK_S, Ask, Closing, Finished, Refused, Reply, Tick

_SILENCE_S = 30 * TICK_S
_CLOSE_S = 1.0
# Small enough that the gateway never spends long on one message.
_BATCH_ASKS = 256
_BATCH_BYTES = 2**20
_REPLIES = msgspec.msgpack.Decoder(list[Reply])
_TICKETS = count()


@dataclass(frozen=True, slots=True)
class Question:
    index: int
    """The prompt's position in its call or stream."""
    ticket: int
    """Its index on the wire, where calls may share a connection."""
    encoded: bytes
    prompt_ids: bytes
    metadata: Any
    samples: int

    @classmethod
    def of(cls, ask: Ask, metadata: Any) -> Question:
        ticket = next(_TICKETS)
        try:
            encoded = msgspec.msgpack.encode(msgspec.structs.replace(ask, index=ticket))
        except (UnicodeEncodeError, OverflowError) as error:
            raise InvalidRequestError(f"Prompt {ask.index}: {error}") from None
        if len(encoded) > MAX_BODY_BYTES - 2 * _BATCH_BYTES:
            raise InvalidRequestError(f"Prompt {ask.index}: it is too large for a message of {MAX_BODY_BYTES} bytes.")
        ids = ask.content if isinstance(ask.content, bytes) else b""
        return cls(ask.index, ticket, encoded, ids, metadata, ask.sampling.n if ask.sampling else 1)


@dataclass(frozen=True, slots=True)
class Answer:
    question: Question
    result: Group | RollfleetError


class Channel:
    """Lives on the transport's loop."""

    def __init__(self, transport: Transport, pool: str) -> None:
        if not isinstance(pool, str):
            raise InvalidRequestError(f"pool must be the name of a pool, not {pool!r}.")
        self.answers: deque[Answer] = deque()
        self.tick: Tick | None = None
        self._transport = transport
        self._query = {"pool": pool, "key": secrets.token_hex(16)}
        self._unanswered: dict[int, Question] = {}
        self._unsent: deque[Question] = deque()
        self._withdrawn: list[int] = []
        self._has_unsent = asyncio.Event()
        self._changed = asyncio.Event()
        self._outage: Retries | None = None
        self._task = asyncio.create_task(self._stay_connected())
        self._task.add_done_callback(lambda _: self._changed.set())

    @property
    def is_well(self) -> bool:
        return self._outage is None and not self._task.done()

    def ask(self, questions: Iterable[Question]) -> None:
        for question in questions:
            self._unanswered[question.ticket] = question
            self._unsent.append(question)
        self._has_unsent.set()

    def withdraw(self, tickets: list[int]) -> None:
        self._withdrawn += [ticket for ticket in tickets if self._unanswered.pop(ticket, None)]
        if self._withdrawn:
            self._unsent = deque(question for question in self._unsent if question.ticket in self._unanswered)
            self._has_unsent.set()

    async def changed(self) -> None:
        """Wait for an answer or a tick. Raises once the channel has given up."""
        if self._task.cancelled():
            raise InvalidRequestError(CLOSED)
        if self._task.done():
            self._task.result()
        await self._changed.wait()
        self._changed.clear()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._converse()
            except UnavailableError as error:
                await self._current_outage().wait(error)

    def _current_outage(self) -> Retries:
        self._outage = self._outage or Retries(self._transport, self._transport.timeout)
        return self._outage

    async def _converse(self) -> None:
        transport = self._transport
        try:
            async with asyncio.timeout(min(_SILENCE_S, transport.timeout)):
                url = transport.url + SAMPLES_PATH
                socket = await transport.session.ws_connect(url, params=self._query, max_msg_size=0)
            transport.reached = True
            self._unsent = deque(self._unanswered.values())
            sender = asyncio.create_task(self._send(socket))
            try:
                while (message := await socket.receive(_SILENCE_S)).type is aiohttp.WSMsgType.BINARY:
                    self._receive(_REPLIES.decode(message.data))
            finally:
                sender.cancel()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CLOSE_S):
                        await socket.close()
        except aiohttp.WSServerHandshakeError as error:
            problem = f"{transport.url} opened no WebSocket. {CHECK_THE_URL}, and that any proxy passes WebSockets."
            raise transport.refusal(error.status, problem.encode()) from None
        except (*CONNECTION_ERRORS, aiohttp.ClientResponseError, TimeoutError) as error:
            raise transport.unreachable(error) from error
        raise transport.unreachable(ConnectionError("the gateway closed the connection"))

    async def _send(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        while True:
            while self._unsent or self._withdrawn:
                batch: list[msgspec.Raw] = []
                size = 0
                while self._unsent and len(batch) < _BATCH_ASKS and size < _BATCH_BYTES:
                    batch.append(msgspec.Raw(self._unsent.popleft().encoded))
                    size += len(batch[-1])
                withdrawn, self._withdrawn = self._withdrawn, []
                try:
                    await socket.send_bytes(msgspec.msgpack.encode({"asks": batch, "withdrawn": withdrawn}))
                except CONNECTION_ERRORS:
                    return  # The receiver finds that out too, and reconnects.
            self._has_unsent.clear()
            await self._has_unsent.wait()

    def _receive(self, replies: list[Reply]) -> None:
        self._changed.set()
        for reply in replies:
            if isinstance(reply, Closing):
                raise reply.failure.error()
            if isinstance(reply, Tick):
                self._note(reply)
            elif question := self._unanswered.pop(reply.index, None):
                self.answers.append(Answer(question, _result(reply, question)))

    def _note(self, tick: Tick) -> None:
        self.tick = tick
        if tick.problem is None or not self._unanswered:
            self._outage = None
        elif self._transport.loop.time() > self._current_outage().deadline:
            raise UnavailableError(f"Nothing could be sampled for {self._transport.timeout:g} s: {tick.problem}")


def _result(reply: Finished | Refused, question: Question) -> Group | RollfleetError:
    if isinstance(reply, Refused):
        return reply.failure.error(f"Prompt {question.index}: ")
    group = read_group(reply, reply.prompt_ids or question.prompt_ids, question.metadata)
    group.index = question.index
    return group
