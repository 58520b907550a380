"""The WebSocket that `rollfleet.Client` samples through."""

import asyncio
from contextlib import suppress

import msgspec
from aiohttp import WSMessage, WSMsgType, web

from rollfleet.errors import InvalidRequestError, RollfleetError
from rollfleet.manifest import POLICY
from rollfleet.wire.failure import Failure
from rollfleet.wire.limits import MAX_BODY_BYTES
from rollfleet.wire.samples import TICK_S, Closing, Submit
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.call import Call

# A client that reads nothing for this long loses its connection, and submits again when it wakes.
_SEND_S = 300.0
_SUBMIT = msgspec.msgpack.Decoder(Submit)


class SampleSockets:
    def __init__(self, fleet: Fleet, backlog: Backlog) -> None:
        self._fleet = fleet
        self._backlog = backlog
        self._by_key: dict[str, asyncio.Task[None]] = {}

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(max_msg_size=MAX_BODY_BYTES, compress=False, timeout=1.0)
        await socket.prepare(request)
        key = request.query.get("key") or str(id(socket))
        if earlier := self._by_key.get(key):
            # The client has given up on that connection, and submits its unfinished prompts again on this one.
            earlier.cancel()
        task = self._by_key[key] = asyncio.create_task(self._converse(socket, request.query.get("pool", POLICY)))
        try:
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
        finally:
            task.cancel()
            if self._by_key.get(key) is task:
                del self._by_key[key]
        return socket

    async def hang_up(self, _: web.Application) -> None:
        for task in self._by_key.values():
            task.cancel()

    async def _converse(self, socket: web.WebSocketResponse, pool: str) -> None:
        with suppress(ConnectionError, TimeoutError):
            try:
                await _exchange(socket, Call(self._fleet, pool, self._backlog))
            except RollfleetError as error:
                await socket.send_bytes(msgspec.msgpack.encode([Closing(Failure.of(error))]))


async def _exchange(socket: web.WebSocketResponse, call: Call) -> None:
    tasks = [asyncio.create_task(_read(socket, call)), asyncio.create_task(_write(socket, call))]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        call.close()


async def _read(socket: web.WebSocketResponse, call: Call) -> None:
    message: WSMessage
    async for message in socket:
        if message.type is WSMsgType.ERROR:
            return
        try:
            submit = _SUBMIT.decode(message.data)
        except (msgspec.DecodeError, TypeError) as error:
            raise InvalidRequestError(f"Bad message: {error}") from None
        call.withdraw(submit.withdrawn)
        await call.submit(submit.asks)


async def _write(socket: web.WebSocketResponse, call: Call) -> None:
    loop = asyncio.get_running_loop()
    tick_due, ticked_version = 0.0, -1
    while True:
        with call.delivering() as replies:
            if loop.time() >= tick_due or call.version != ticked_version:
                tick = call.tick()
                replies.insert(0, tick)
                tick_due, ticked_version = loop.time() + TICK_S, tick.version
            if replies:
                async with asyncio.timeout(_SEND_S):
                    await socket.send_bytes(msgspec.msgpack.encode(replies))
        timer = loop.call_later(TICK_S / 8, call.has_replies.set)
        await call.has_replies.wait()
        timer.cancel()
