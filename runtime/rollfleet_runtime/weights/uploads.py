"""Blocks on their way into the store and out to engines, in bounded memory and bounded space."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from rollfleet.errors import NotFoundError, StoreError, UnavailableError, WeightsError
from rollfleet.weights.codec import reuse_freed_buffers
from rollfleet_runtime.weights.history import History
from rollfleet_runtime.weights.records import MANIFEST
from rollfleet_runtime.weights.store import Store

IDLE_UPLOAD_S = 600.0
# When space is short, what a killed trainer left goes sooner.
_STALLED_S = 30.0
_CACHE_BYTES = 192 << 20
_OPEN_UPLOADS = 4
# What a file costs however small it is, which bounds their number.
_FILE_BYTES = 4096
_THREADS = 12


@dataclass
class _Open:
    touched: float
    blocks: set[str] = field(default_factory=set)
    size: int = 0


class Uploads:
    def __init__(self, store: Store, history: History) -> None:
        reuse_freed_buffers()
        self._store = store
        self._history = history
        self._open: dict[str, _Open] = {}
        self._cache: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self._cached_bytes = 0
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="store")

    async def io[**P, T](self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self._threads.submit(work, *args, **kwargs))

    async def put(self, upload: str, name: str, payload: bytes, limit: int) -> None:
        """`limit` bounds one upload's bytes."""
        if name == MANIFEST or (upload not in self._open and upload in self._history.uploads_in_use()):
            raise WeightsError(f"block {name} cannot be added to upload {upload}")
        state = self._open.setdefault(upload, _Open(0.0))
        state.touched = time.monotonic()
        growth = 0 if name in state.blocks else max(len(payload), _FILE_BYTES)
        if state.size + growth > limit:
            raise WeightsError(f"the upload is past the limit of {limit} bytes for this model")
        if sum(other.size for other in self._open.values()) + growth > _OPEN_UPLOADS * limit:
            await self.sweep(_STALLED_S)
            raise UnavailableError("unfinished uploads fill their share of the weight store")
        state.blocks.add(name)
        state.size += growth
        try:
            added = await self.io(self._store.add_block, upload, name, payload)
        except StoreError:
            await self.sweep(_STALLED_S)
            added = await self.io(self._store.add_block, upload, name, payload)
        if added and not self._store.files.folder:
            self._remember((upload, name), payload)

    async def get(self, upload: str, name: str) -> bytes | Path:
        """Every rank reads the same blocks. The page cache serves a local store, and our own cache any other."""
        if path := self._store.block_path(upload, name):
            if not path.exists():
                raise NotFoundError(f"the weight store has no file {name} in upload {upload}")
            return path
        if (upload, name) in self._cache:
            return self._cache[upload, name]
        payload = await self.io(self._store.block, upload, name)
        if name != MANIFEST:
            self._remember((upload, name), payload)
        return payload

    def seal(self, upload: str) -> None:
        """The caller holds the upload in the history, and from now on it takes no blocks."""
        self._open.pop(upload, None)

    async def delete(self, upload: str) -> None:
        """Does nothing to an upload that a version or a reader needs."""
        if upload in self._history.uploads_in_use():
            return
        self._open.pop(upload, None)
        for key in [key for key in self._cache if key[0] == upload]:
            self._cached_bytes -= len(self._cache.pop(key))
        with self._history.holding(upload=upload):
            await self.io(self._store.delete_upload, upload)

    async def sweep(self, idle: float = IDLE_UPLOAD_S) -> None:
        """Deletes what dead trainers and crashed gateways left."""
        stored = await self.io(self._store.uploads)
        now = time.monotonic()
        for upload in {*stored, *self._open} - self._history.uploads_in_use():
            if now - self._open.setdefault(upload, _Open(now)).touched >= idle:
                await self.delete(upload)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _remember(self, key: tuple[str, str], payload: bytes) -> None:
        self._cached_bytes += len(payload) - len(self._cache.get(key, b""))
        self._cache[key] = payload
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1])
