"""HTTP to one gateway, on an event loop in a thread of its own.

Every coroutine here runs on `Transport.loop`, so uploads and samples go on while the caller trains.
"""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import aiohttp

from rollfleet.errors import AuthenticationError, InvalidRequestError, UnavailableError
from rollfleet.wire.failure import error_from_reply

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT_S = 900.0
# A gateway that has never answered is more likely a wrong URL than a restart.
FIRST_CONTACT_S = 10.0
CONNECTION_ERRORS = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, ConnectionError)


class Transport:
    """`timeout` bounds, in seconds, a request and the wait for a fleet that cannot work."""

    def __init__(self, url: str | None = None, token: str | None = None, timeout: float = DEFAULT_TIMEOUT_S) -> None:
        self.url, password = _split_url((url or os.environ.get("ROLLFLEET_URL") or DEFAULT_URL).strip())
        self.token = (token or password or os.environ.get("ROLLFLEET_TOKEN", "")).strip()
        if not self.token or not self.token.isprintable():
            raise AuthenticationError("A one-line token is needed: pass one, or set ROLLFLEET_TOKEN.")
        self.timeout = timeout
        self.reached = False
        self.loop = asyncio.new_event_loop()
        self._session: aiohttp.ClientSession | None = None
        self._thread = threading.Thread(target=self.loop.run_forever, name="rollfleet", daemon=True)
        self._thread.start()

    @property
    def session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {self.token}"},
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(sock_connect=FIRST_CONTACT_S),
            )
        return self._session

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self.loop.is_closed():
            work.close()
            raise InvalidRequestError("This client is closed.")
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Block until `work` is done. Ctrl-C cancels it."""
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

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
                    raise error_from_reply(response.status, await response.read())
                yield response
        except (*CONNECTION_ERRORS, aiohttp.ClientResponseError) as error:
            raise self.unreachable(error) from error

    def unreachable(self, cause: BaseException) -> UnavailableError:
        return UnavailableError(f"Cannot reach the fleet at {self.url}: {str(cause) or type(cause).__name__}")

    def close(self) -> None:
        if self.loop.is_closed():
            return
        self.run(self._end_work())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _end_work(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        if self._session is not None:
            await self._session.close()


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


def _split_url(url: str) -> tuple[str, str]:
    """The URL without its credentials, which must stay out of messages, and its password."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidRequestError(f"The fleet's URL must look like {DEFAULT_URL}.")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}", unquote(parts.password or "")
