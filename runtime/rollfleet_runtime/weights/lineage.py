"""The model that a store belongs to, its versions' digests, and the proof that an engine holds one of them."""

import asyncio

import msgspec

from rollfleet.errors import StoreError, UnavailableError
from rollfleet.wire.weights import Catalog
from rollfleet_runtime.weights.followers import call
from rollfleet_runtime.weights.history import History
from rollfleet_runtime.weights.records import Entry, Identity
from rollfleet_runtime.weights.store import Store
from rollfleet_runtime.weights.targets import Description, Holding, WeightTarget


class Lineage:
    def __init__(self, model: str, store: Store, history: History, identity: Identity | None) -> None:
        """It blocks, to read the latest version's digests."""
        self._model = model
        self._store = store
        self._history = history
        self._pinning = asyncio.Lock()
        self.identity = identity
        self.order = asyncio.Lock()
        """Held by whoever changes what the latest version is."""
        self.digests = self._digests_of(history.versions.get(history.latest)) if identity else None
        """Of the latest version. None while there are only dummy weights, or none."""

    @property
    def pinned(self) -> Identity:
        if self.identity is None:
            raise UnavailableError("no engine has loaded the model yet, so its tensors are not known")
        return self.identity

    @property
    def catalog(self) -> Catalog:
        return self.pinned.catalog

    async def recognise(self, target: WeightTarget, url: str, token: str) -> Holding:
        """What an engine holds, if it is one of this store's versions. It is told to fetch blocks from `url`."""
        holding = await self._pin(target, url, token) if self.digests is None else None
        holding = holding or await _adopt(target, self.catalog, url, token)
        if holding.version > self._history.latest:
            raise StoreError(f"{target.name} holds version {holding.version}, which the weight store does not have")
        if holding.version == 0 or holding.version in self._history.versions:
            expected = await asyncio.to_thread(self._digests_of, self._history.versions.get(holding.version))
            if expected is not None and expected != holding.digests:
                raise StoreError(
                    f"{self._model} does not have the weights that the weight store knows as version"
                    f" {holding.version}: restore the model as it was, or use another store"
                )
        return holding

    async def _pin(self, target: WeightTarget, url: str, token: str) -> Holding | None:
        """The first engine defines version 0."""
        async with self._pinning:
            if self.digests is not None:
                return None
            found: Description = await call(target, 0, "describe")
            identity = self.identity or Identity(
                model=self._model, revision=found.revision, catalog=found.catalog, digests=None
            )
            holding = await _adopt(target, identity.catalog, url, token)
            async with self.order:
                if holding.version == 0 and self.digests is None:
                    identity = msgspec.structs.replace(identity, digests=holding.digests)
                    await asyncio.to_thread(self._store.set_identity, identity, replace=self.identity is not None)
                    self.identity, self.digests = identity, identity.digests
            return holding

    def _digests_of(self, entry: Entry | None) -> list[int] | None:
        """Version 0 has no entry."""
        return self._store.manifest(entry.upload).digests if entry else self.pinned.digests


async def _adopt(target: WeightTarget, catalog: Catalog, url: str, token: str) -> Holding:
    holding: Holding = await call(target, catalog.nbytes, "adopt", catalog, url, token)
    return holding
