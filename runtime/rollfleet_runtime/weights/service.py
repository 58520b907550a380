"""The gateway's weights: one order of versions, each verified, then recorded, then served."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

import msgspec

from rollfleet.errors import StaleBaseError, StoreError, UnavailableError, WeightsError
from rollfleet.manifest import RolloutClusterSpec
from rollfleet.wire.weights import MAX_ADAPTER_BYTES, MAX_BLOCK_BYTES, Published, Served, Update
from rollfleet_runtime.weights import checks
from rollfleet_runtime.weights.followers import Followers
from rollfleet_runtime.weights.history import History
from rollfleet_runtime.weights.jobs import Export, Jobs, Rewrite, Verify
from rollfleet_runtime.weights.lineage import Lineage
from rollfleet_runtime.weights.records import Entry, Manifest
from rollfleet_runtime.weights.store import Store
from rollfleet_runtime.weights.targets import WeightTarget
from rollfleet_runtime.weights.upkeep import Upkeep
from rollfleet_runtime.weights.uploads import Uploads

log = logging.getLogger(__name__)

Engines = Callable[[], Sequence[WeightTarget]]
# Given a new version's bytes, and the seconds that it took to be served.
OnVersion = Callable[[int, float], None]

_WAIT_FOR_AN_ENGINE_S = 30.0


class WeightService:
    def __init__(
        self,
        spec: RolloutClusterSpec,
        store: Store,
        history: History,
        lineage: Lineage,
        scratch: Path,
        url: str,
        token: str,
        engines: Engines,
        sleepers: Engines,
        on_version: OnVersion,
    ) -> None:
        """`sleepers` are not among `engines`, as their weights sleep, but they can judge an adapter."""
        self._spec = spec
        self._store = store
        self._access = (url, token)
        self._engines = engines
        self._lineage = lineage
        self._publishing: dict[str, asyncio.Task[Published]] = {}
        self._jobs = Jobs(store.files.url, scratch)
        self._followers = Followers(history)
        self._sleepers = sleepers
        self._on_version = on_version
        self.history = history
        self.uploads = Uploads(store, history)
        self._upkeep = Upkeep(store, history, self.uploads, self._jobs)
        if lineage.identity:
            self._upkeep.wake(lineage.catalog.nbytes)

    @classmethod
    async def open(
        cls,
        spec: RolloutClusterSpec,
        state_dir: Path | str,
        url: str,
        token: str,
        engines: Engines,
        sleepers: Engines = list,
        on_version: OnVersion = lambda size, seconds: None,
    ) -> Self:
        def read() -> tuple[Store, History, Lineage]:
            store = Store(spec.weight_store.url or str(Path(state_dir, "weights").absolute()))
            identity = store.identity()
            if identity and identity.model != spec.model:
                raise StoreError(f"the weight store belongs to {identity.model}, not {spec.model}: use another store")
            history = History(spec.weight_store.keep_versions, store.entries("versions"), store.entries("snapshots"))
            return store, history, Lineage(spec.model, store, history, identity)

        store, history, lineage = await asyncio.to_thread(read)
        scratch = Path(state_dir, "scratch").absolute()
        return cls(spec, store, history, lineage, scratch, url, token, engines, sleepers, on_version)

    @property
    def version(self) -> int:
        return self.history.latest

    @property
    def revision(self) -> str | None:
        return self._lineage.identity.revision if self._lineage.identity else None

    @property
    def loaded(self) -> bool:
        return self._lineage.digests is not None

    @property
    def upload_limit(self) -> int:
        # No block is more than twice the size of the words that it covers, a small header aside.
        return 2 * self._lineage.catalog.nbytes + MAX_BLOCK_BYTES + (MAX_ADAPTER_BYTES if self._spec.lora else 0)

    def served(self) -> Served:
        return Served(
            **msgspec.structs.asdict(self._lineage.catalog),
            version=self.version,
            oldest_version=self.history.oldest,
            digests=self._lineage.digests,
            max_lora_rank=self._spec.lora.max_rank if self._spec.lora else None,
        )

    async def admit(self, target: WeightTarget, on_current: Callable[[], None]) -> None:
        """Proves that an engine holds one of this store's versions, and brings it to the latest."""
        holding = await self._lineage.recognise(target, *self._access)
        target.version, target.update_path = holding.version, holding.path
        await self._followers.admit(target, on_current)

    async def let_finish(self, target: WeightTarget) -> None:
        """For an engine that has left `engines`: waits until no update of it is under way."""
        await self._followers.let_finish(target)

    async def publish(self, upload: str, update: Update) -> Published:
        return await self._once(upload, lambda: self._publish(upload, update))

    async def rollback(self, upload: str, version: int) -> Published:
        return await self._once(upload, lambda: self._rollback(upload, version))

    async def export(self, version: int) -> AsyncGenerator[bytes]:
        steps = self._steps_to(version)
        with self.history.holding(steps):
            async with aclosing(self._jobs.output(steps, Export(), self._lineage.catalog.nbytes)) as output:
                async for chunk in output:
                    yield chunk

    async def close(self) -> None:
        for task in self._publishing.values():
            task.cancel()
        await asyncio.gather(*self._publishing.values(), return_exceptions=True)
        await self._followers.close()
        await self._upkeep.close()
        self.uploads.close()

    def _steps_to(self, version: int) -> list[Entry]:
        self.history.require(version)
        if version == 0 and self._lineage.pinned.digests is None:
            raise WeightsError("version 0 is dummy weights, which cannot be rebuilt")
        return self.history.route(0, version)

    async def _once(self, upload: str, work: Callable[[], Coroutine[Any, Any, Entry]]) -> Published:
        """A repeated request gets the first one's answer, and a client that goes away interrupts nothing."""

        async def in_order() -> Published:
            try:
                with self.history.holding(upload=upload):
                    self.uploads.seal(upload)
                    async with self._lineage.order:
                        entry = self.history.made_from(upload) or await work()
                return Published(entry.version, entry.size)
            except WeightsError:
                await self.uploads.delete(upload)
                raise
            finally:
                del self._publishing[upload]

        if upload not in self._publishing:
            self._publishing[upload] = asyncio.create_task(in_order())
        return await asyncio.shield(self._publishing[upload])

    async def _publish(self, upload: str, update: Update) -> Entry:
        stored = await self.uploads.io(self._store.block_sizes, upload)
        if update.adapter is None:
            manifest = Manifest(digests=update.digests or [], blocks=update.blocks)
            checks.check_manifest(manifest, self._lineage.catalog, stored)
            if not checks.is_whole(manifest.blocks, self._lineage.catalog):
                self._check_base(update.base)
        elif update.blocks or update.digests or not self._spec.lora:
            raise WeightsError("an adapter must be published by itself, to a fleet whose manifest has `lora`")
        elif self._lineage.digests is None:
            raise WeightsError("the fleet has dummy weights: publish whole weights before an adapter")
        else:
            checks.check_adapter(update.adapter, upload, stored)
            manifest = Manifest(digests=self._lineage.digests, adapter=update.adapter)
        await self.uploads.io(self._store.set_manifest, upload, manifest)
        return await self._commit(upload, manifest)

    def _check_base(self, base: int | None) -> None:
        if base is None or self._lineage.digests is None:
            raise WeightsError("an update with no base version must give every tensor whole")
        if base != self.version:
            raise StaleBaseError(f"the update was made against version {base}, but the fleet is at {self.version}")

    async def _rollback(self, upload: str, version: int) -> Entry:
        steps = self._steps_to(version)
        with self.history.holding(steps):
            await self._jobs.run(steps, Rewrite(upload, unless=self._lineage.digests), self._lineage.catalog.nbytes)
            return await self._commit(upload, await self.uploads.io(self._store.manifest, upload))

    async def _commit(self, upload: str, manifest: Manifest) -> Entry:
        started = time.monotonic()
        entry = self.history.next_entry(
            upload,
            size=sum(block.size for block in manifest.blocks),
            whole=checks.is_whole(manifest.blocks, self._lineage.catalog),
            adapter_upload=manifest.adapter.upload if manifest.adapter else None,
        )
        try:
            await self._verify(entry)
            verified = time.monotonic()
            await self._record(entry)
        except Exception:
            self._followers.discard(self._engines(), entry)
            raise
        self.history.add(entry)
        self._lineage.digests = manifest.digests
        await self._followers.announce(self._engines(), patience=verified - started)
        times = (entry.size / 1e6, verified - started, time.monotonic() - verified)
        log.info("Version %d: %.1f MB, verified in %.3f s, served %.3f s later", entry.version, *times)
        self._on_version(entry.size, time.monotonic() - started)
        self._upkeep.wake(self._lineage.catalog.nbytes)
        return entry

    async def _record(self, entry: Entry) -> None:
        """A write that failed may yet have landed. Its files are kept until it has been taken back."""
        if self.history.unsure:
            await self.uploads.io(self._store.withdraw, self.history.unsure)
        self.history.unsure = entry
        try:
            await self.uploads.io(self._store.add_entry, "versions", entry)
        except StoreError:
            await self.uploads.io(self._store.withdraw, entry)
            self.history.unsure = None
            raise
        self.history.unsure = None

    async def _verify(self, entry: Entry) -> None:
        if all(target.version < self.version for target in self._engines()):
            await self._followers.any_caught_up(_WAIT_FOR_AN_ENGINE_S)
        if await self._followers.verify(self._engines(), entry):
            return
        if entry.adapter_upload == entry.upload:
            if await self._followers.ask(self._sleepers()[:1], "check_adapter", entry):
                return
            raise UnavailableError("no engine is free to check the adapter against the model")
        steps = [] if entry.whole else self.history.route(0, self.version)
        try:
            with self.history.holding(steps):
                await self._jobs.run(steps, Verify(entry.upload, entry.whole), self._lineage.catalog.nbytes)
        except StoreError as error:
            if entry.whole:
                raise
            # Whole weights need nothing that is stored, so they also mend a damaged store.
            raise StaleBaseError(f"the latest version cannot be built on: {error}") from error
