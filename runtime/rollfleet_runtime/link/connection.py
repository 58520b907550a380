"""Length-prefixed MessagePack frames on a TCP connection that opens with the engine's secret."""

import asyncio
import hmac
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import msgspec

from rollfleet_runtime.link.messages import Order, Report
from rollfleet_runtime.link.settings import EngineInfo

_LENGTH = struct.Struct("<Q")
_HANDSHAKE_S = 10.0
_READ_BUFFER = 4 * 2**20
_ORDERS = msgspec.msgpack.Decoder(list[Order])
_REPORTS = msgspec.msgpack.Decoder(list[Report])


class Connection[Sent, Received]:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, decode: Callable[[bytes], list[Received]]
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._decode = decode
        self._unsent: list[Sent] = []

    def send(self, message: Sent) -> None:
        """All that is sent in one turn of the event loop leaves as one frame."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(message)

    async def frames(self) -> AsyncIterator[list[Received]]:
        """Ends when the connection does."""
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                yield self._decode(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()

    def _flush(self) -> None:
        frame = msgspec.msgpack.encode(self._unsent)
        self._unsent = []
        if not self._writer.is_closing():
            self._writer.write(_LENGTH.pack(len(frame)) + frame)


ToEngine = Connection[Order, Report]
ToGateway = Connection[Report, Order]


async def connect(engine: EngineInfo) -> ToEngine:
    async with asyncio.timeout(_HANDSHAKE_S):
        reader, writer = await asyncio.open_connection(engine.address, engine.port, limit=_READ_BUFFER)
    writer.write(engine.secret)
    return Connection(reader, writer, _REPORTS.decode)


async def listen(address: str, secret: bytes, serve: Callable[[ToGateway], Awaitable[None]]) -> asyncio.Server:
    """Listen on a port that the system picks, and serve each connection that knows `secret`."""

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            offered = b""
            with suppress(asyncio.IncompleteReadError, OSError):
                offered = await asyncio.wait_for(reader.readexactly(len(secret)), _HANDSHAKE_S)
            if hmac.compare_digest(offered, secret):
                gateway: ToGateway = Connection(reader, writer, _ORDERS.decode)
                await serve(gateway)
                # A gateway hangs up once it has read why the engine broke. Hanging up first would lose that.
                async for _ in gateway.frames():
                    pass
        finally:
            writer.close()

    return await asyncio.start_server(accept, address, 0, limit=_READ_BUFFER)
