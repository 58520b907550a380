"""A program that works for the gateway. It starts on first use, again after it has died, and ends with the gateway."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import msgspec

from rollfleet.errors import UnavailableError
from rollfleet.wire.limits import MAX_BODY_BYTES
from rollfleet_runtime.compat.messages import FromChild
from rollfleet_runtime.link.connection import Connection

log = logging.getLogger(__name__)

Listener = Callable[[FromChild | UnavailableError], None]

_EXIT_S = 1.0
_FROM_CHILD = msgspec.msgpack.Decoder(list[FromChild])


class Child:
    def __init__(self, role: str, environment: Mapping[str, str]) -> None:
        self._role = role
        self._environment = environment
        self._numbers = count()
        self._listeners: dict[int, Listener] = {}
        self._starting = asyncio.Lock()
        self._link: Connection[Any, FromChild] | None = None
        self._reading: asyncio.Task[None] | None = None

    async def start(self) -> None:
        async with self._starting:
            if self._link is not None:
                return
            ours, theirs = socket.socketpair()
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", f"{__package__}.{self._role}", str(theirs.fileno())),
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, **self._environment},
                )
            self._link = await _connect(ours, _FROM_CHILD.decode)
            self._reading = asyncio.create_task(self._read(self._link, process))

    @contextmanager
    def exchange(self, listener: Listener) -> Iterator[int]:
        """Gives a number. `listener` gets the messages about it, or an error if the program ends. `start` it first."""
        number = next(self._numbers)
        self._listeners[number] = listener
        try:
            yield number
        finally:
            self._listeners.pop(number, None)

    def send(self, message: msgspec.Struct) -> None:
        if self._link is not None:
            self._link.send(message)

    def stop(self) -> None:
        if self._link is not None:
            self._link.close()

    async def close(self) -> None:
        self.stop()
        if self._reading is not None:
            await self._reading

    async def _read(self, link: Connection[Any, FromChild], process: asyncio.subprocess.Process) -> None:
        try:
            async for messages in link.frames():
                for message in messages:
                    if listener := self._listeners.get(message.number):
                        listener(message)
        finally:
            link.close()
            self._link = None
            listeners, self._listeners = self._listeners, {}
            if listeners:
                log.warning("The %s has ended under %d requests", self._role, len(listeners))
            for listener in listeners.values():
                listener(UnavailableError(f"The gateway's {self._role} process has ended. Send this again."))
            try:
                await asyncio.wait_for(process.wait(), _EXIT_S)
            except TimeoutError:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()


async def connect_to_gateway(orders: Any) -> Connection[FromChild, Any]:
    """The child's end. `orders` is the type of what it is sent."""
    return await _connect(socket.socket(fileno=int(sys.argv[1])), msgspec.msgpack.Decoder(list[orders]).decode)


async def _connect(end: socket.socket, decode: Callable[[bytes], list[Any]]) -> Connection[Any, Any]:
    return Connection(*await asyncio.open_connection(sock=end, limit=MAX_BODY_BYTES), decode)
