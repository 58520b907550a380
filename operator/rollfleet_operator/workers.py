"""Runs one reconcile at a time for each RolloutCluster: on a change, when its gateway has news, and now and then."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Set
from contextlib import suppress
from dataclasses import dataclass, field

from rollfleet_operator import metrics
from rollfleet_operator.api import ApiError
from rollfleet_operator.logs import about_fleet
from rollfleet_operator.reconcile import Outcome

logger = logging.getLogger(__name__)

Key = tuple[str, str]
# Gives the outcome, and the versions of the objects that the pass read or wrote.
Reconciler = Callable[[Key, Outcome], Awaitable[tuple[Outcome | None, Set[str]]]]

_POLL_SECONDS = 2
_PROGRESS_SECONDS = 20
# The most that a silent watch can delay a change to a known fleet.
_RESYNC_SECONDS = 60
_LONGEST_BACKOFF = 30
# Lets a burst of pod events become one pass.
_REST_SECONDS = 0.2


@dataclass
class _Inbox:
    versions: set[str] = field(default_factory=set)
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


class Workers:
    def __init__(self, reconciler: Reconciler) -> None:
        self._reconciler = reconciler
        self._inboxes: dict[Key, _Inbox] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def notify(self, key: Key, version: str) -> None:
        if key not in self._inboxes:
            self._inboxes[key] = _Inbox()
            task = asyncio.create_task(self._work(key, self._inboxes[key]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._inboxes[key].versions.add(version)
        self._inboxes[key].arrived.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _work(self, key: Key, inbox: _Inbox) -> None:
        last, failures = Outcome(), 0
        while True:
            inbox.versions.clear()
            try:
                with metrics.RECONCILE_SECONDS.time():
                    outcome, seen = await self._reconciler(key, last)
            except Exception as error:
                failures += 1
                _log_failure(key, error)
                await asyncio.sleep(min(0.1 * 2 ** min(failures, 10), _LONGEST_BACKOFF))
                continue
            if outcome is None and not inbox.versions:
                del self._inboxes[key]
                metrics.forget(key)
                return
            last, failures = outcome or Outcome(), 0
            await asyncio.sleep(_REST_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROGRESS_SECONDS if last.in_progress else _RESYNC_SECONDS):
                    await _news(inbox, seen, last)


async def _news(inbox: _Inbox, seen: Set[str], last: Outcome) -> None:
    """The echoes of a pass's own writes are not news."""
    while inbox.versions <= seen:
        inbox.arrived.clear()
        try:
            async with asyncio.timeout(_POLL_SECONDS if last.gateway_changed else None):
                await inbox.arrived.wait()
        except TimeoutError:
            if last.gateway_changed and await last.gateway_changed():
                return


def _log_failure(key: Key, error: Exception) -> None:
    if isinstance(error, ApiError) and error.status == 409:
        logger.debug("An object changed during a pass: %s", error, extra=about_fleet(key))
        return
    metrics.RECONCILE_ERRORS.inc()
    expected = isinstance(error, ApiError | OSError)
    logger.error("A pass failed and will be tried again: %r", error, exc_info=not expected, extra=about_fleet(key))
