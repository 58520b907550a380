"""An event loop in a thread of its own, so that uploads and samples go on while the caller trains."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import AsyncExitStack, closing
from typing import Any

from rollfleet.errors import InvalidRequestError

CLOSED = "This client is closed. Make a new one."


class LoopThread:
    """Work that it has accepted always ends: with a result, or cancelled by `stop`."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.cleanup = AsyncExitStack()
        """Unwound on the loop, after the last work has ended."""
        self._stopped = False
        # Finalizers submit and stop, and the garbage collector may run one anywhere.
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._live, name="rollfleet", daemon=True)
        self._thread.start()

    @property
    def accepts_work(self) -> bool:
        return self._thread.is_alive() and not self._stopped

    def submit[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._thread.is_alive():
            with self._lock:
                if not self._stopped:
                    return asyncio.run_coroutine_threadsafe(work, self.loop)
        work.close()
        raise InvalidRequestError(CLOSED if self._stopped else "This client was made before a fork. Make a new one.")

    def run[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Block until `work` is done. Ctrl-C cancels it."""
        future = self.submit(work)
        try:
            return future.result()
        except CancelledError:
            raise InvalidRequestError(CLOSED) from None
        finally:
            future.cancel()

    async def wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        """`run`, from another event loop."""
        try:
            return await asyncio.wrap_future(self.submit(work))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise InvalidRequestError(CLOSED) from None

    def stop(self, patience: float | None = None) -> None:
        if not self._thread.is_alive():
            return
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join(patience)

    def _live(self) -> None:
        with closing(self.loop):
            self.loop.run_forever()
            self.loop.run_until_complete(self._end_work())

    async def _end_work(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self.cleanup.aclose()
