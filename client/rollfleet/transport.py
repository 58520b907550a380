"""HTTP to one gateway, with retries. Every coroutine here runs on `Transport.loop`."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, SupportsFloat

import aiohttp
import msgspec

from rollfleet.address import WHERE_TOKENS_ARE, resolve_address
from rollfleet.errors import AuthenticationError, InvalidRequestError, RollfleetError, UnavailableError
from rollfleet.loop_thread import LoopThread
from rollfleet.wire.failure import error_from_reply

DEFAULT_TIMEOUT_S = 900.0
# A gateway that has never answered is more likely a wrong URL than a restart.
FIRST_CONTACT_S = 10.0
CONNECTION_ERRORS = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, ConnectionError)
CHECK_THE_URL = "Check that the URL is a Rollfleet gateway's, with no /v1 at its end"
_FINALIZER_S = 1.0


class Transport:
    """`timeout` bounds, in seconds, a request and the wait for a fleet that cannot work."""

    def __init__(self, url: str | None = None, token: str | None = None, timeout: float = DEFAULT_TIMEOUT_S) -> None:
        self.url, self.token = resolve_address(url, token)
        if not (isinstance(timeout, SupportsFloat) and timeout > 0):
            raise InvalidRequestError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.timeout = float(timeout)
        self.reached = False
        self._thread = LoopThread()
        self.loop = self._thread.loop
        weakref.finalize(self, self._thread.stop, _FINALIZER_S)

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self.token}"},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=FIRST_CONTACT_S),
        )
        self._thread.cleanup.push_async_callback(session.close)
        return session

    @property
    def is_open(self) -> bool:
        return self._thread.accepts_work

    def submit[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._thread.submit(work)

    def run[T](self, work: Coroutine[Any, Any, T]) -> T:
        return self._thread.run(work)

    async def wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        return await self._thread.wait(work)

    def close(self) -> None:
        self._thread.stop()

    async def fetch[T](self, shape: type[T], method: str, path: str, body: bytes | None = None) -> T:
        """`request`, for a reply in JSON."""
        try:
            return msgspec.json.decode(await self.request(method, path, body), type=shape)
        except msgspec.DecodeError as error:
            problem = f"The reply to {method} {self.url}{path} cannot be read ({error})"
            raise InvalidRequestError(f"{problem}. {CHECK_THE_URL}.") from None

    async def request(self, method: str, path: str, body: bytes | None = None, timeout: float | None = None) -> bytes:
        """Send a request, again after a lost connection or a 503, until `timeout`."""
        timeout = self.timeout if timeout is None else timeout
        retries = Retries(self, timeout)
        while True:
            try:
                async with asyncio.timeout_at(retries.deadline), self.stream(method, path, data=body) as response:
                    return await response.read()
            except UnavailableError as error:
                await retries.wait(error)
            except TimeoutError:
                raise UnavailableError(f"{self.url} did not answer {method} {path} in {timeout:g} s.") from None

    @asynccontextmanager
    async def stream(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """One attempt, with aiohttp's request options. A lost connection raises `UnavailableError`."""
        try:
            async with self.session.request(method, self.url + path, **options) as response:
                self.reached = True
                if not response.ok:
                    raise self.refusal(response.status, await response.read())
                yield response
        except (*CONNECTION_ERRORS, aiohttp.ClientResponseError) as error:
            raise self.unreachable(error) from error

    def refusal(self, status: int, body: bytes) -> RollfleetError:
        if status == AuthenticationError.status:
            return AuthenticationError(f"{self.url} refused the token. Use this fleet's own: {WHERE_TOKENS_ARE}")
        return error_from_reply(status, body)

    def unreachable(self, cause: BaseException) -> UnavailableError:
        advice = "Check that it is still running" if self.reached else "Start it, or give its URL in ROLLFLEET_URL"
        reason = str(cause) or type(cause).__name__
        return UnavailableError(f"Cannot reach the fleet at {self.url} ({reason}). {advice}.")


class Retries:
    """The pauses between attempts during one outage."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self._transport = transport
        self._started = transport.loop.time()
        self._pause = 0.05
        self.deadline = self._started + timeout

    async def wait(self, error: UnavailableError) -> None:
        """Pause before the next attempt, or raise `error` if no time is left for one."""
        deadline = self.deadline if self._transport.reached else min(self.deadline, self._started + FIRST_CONTACT_S)
        if self._transport.loop.time() + 2 * self._pause >= deadline:
            raise error
        await asyncio.sleep(self._pause)
        self._pause = min(2 * self._pause, 1.0)
