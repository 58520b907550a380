"""Snapshots and clean-up, which keep the store's size and an engine's catch-up time flat."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from rollfleet.wire.weights import new_upload_name
from rollfleet_runtime.weights.history import History
from rollfleet_runtime.weights.jobs import Jobs, Rewrite
from rollfleet_runtime.weights.records import Entry
from rollfleet_runtime.weights.store import Shelf, Store
from rollfleet_runtime.weights.uploads import Uploads

log = logging.getLogger(__name__)

_PERIOD_S = 60.0


class Upkeep:
    def __init__(self, store: Store, history: History, uploads: Uploads, jobs: Jobs) -> None:
        self._store = store
        self._history = history
        self._uploads = uploads
        self._jobs = jobs
        self._model_bytes = 0
        self._dropped: set[str] = set()
        self._chores = {chore: asyncio.Event() for chore in (self._snapshot, self._expire)}
        self._tasks = [asyncio.create_task(_repeat(chore, due)) for chore, due in self._chores.items()]
        self._tasks.append(asyncio.create_task(_repeat(uploads.sweep, asyncio.Event())))

    def wake(self, model_bytes: int) -> None:
        self._model_bytes = model_bytes
        for due in self._chores.values():
            due.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _snapshot(self) -> None:
        history = self._history
        if not self._model_bytes or not history.needs_snapshot(self._model_bytes):
            return
        latest, steps, upload = history.versions[history.latest], history.route(0, history.latest), new_upload_name()
        try:
            with history.holding([*steps, latest], upload):
                await self._jobs.run(steps, Rewrite(upload), self._model_bytes)
                size = sum(block.size for block in (await self._uploads.io(self._store.manifest, upload)).blocks)
                entry = msgspec.structs.replace(latest, upload=upload, size=size, whole=True)
                await self._uploads.io(self._store.add_entry, "snapshots", entry)
                history.snapshots[entry.version] = entry
        except Exception:
            self._dropped.add(upload)
            raise
        finally:
            self.wake(self._model_bytes)

    async def _expire(self) -> None:
        versions, snapshots = self._history.expired()
        await self._drop("versions", versions, self._history.versions)
        await self._drop("snapshots", snapshots, self._history.snapshots)
        for upload in self._dropped - self._history.uploads_in_use():
            await self._uploads.delete(upload)
            self._dropped.discard(upload)

    async def _drop(self, shelf: Shelf, expired: list[Entry], kept: dict[int, Entry]) -> None:
        for entry in reversed(expired):
            # The entry goes before its files, so that a crash leaves no version that cannot be read.
            await self._uploads.io(self._store.delete_entry, shelf, entry)
            del kept[entry.version]
            self._dropped |= entry.uploads


async def _repeat(chore: Callable[[], Awaitable[None]], due: asyncio.Event) -> None:
    while True:
        due.clear()
        try:
            await chore()
        except Exception as error:
            log.warning("Upkeep of the weight store failed, and will be tried again: %s", error)
            await asyncio.sleep(_PERIOD_S)
        with suppress(TimeoutError):
            await asyncio.wait_for(due.wait(), _PERIOD_S)
