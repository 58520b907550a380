"""An engine's weights, as the gateway drives them. Ranks do slow work on threads, so that decoding goes on."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from itertools import chain
from typing import Any, Self

import msgspec

from rollfleet.errors import WeightsError
from rollfleet.wire.weights import Catalog
from rollfleet_runtime.engine.weights.fetching import fetch
from rollfleet_runtime.engine.weights.messages import (
    ADAPTER_ID,
    ADAPTER_NAME,
    Fit,
    Held,
    Loaded,
    Outcome,
    Setup,
    Shard,
)
from rollfleet_runtime.weights.proof import prove, tensor_digests
from rollfleet_runtime.weights.records import MANIFEST, Manifest
from rollfleet_runtime.weights.targets import Description, Holding

log = logging.getLogger(__name__)

# Each poll costs the ranks a short gap between two steps.
_POLL_S = 0.015
_SLOWEST_POLL_S = 0.25


class EngineWeights:
    def __init__(self, llm: Any, on_weight_update: str) -> None:
        self.version = 0
        self.updating = False
        self.lora_request: Any = None
        self._llm = llm
        self._recompute = on_weight_update == "recompute"
        self._setup: Setup
        self._shards: list[Shard] | None = None
        self._digests: list[int] | None = None
        self._staging: tuple[str, asyncio.Task[Manifest]] | None = None
        self._writing = asyncio.Lock()
        self._failure: BaseException | None = None

    @classmethod
    async def start(cls, llm: Any, on_weight_update: str) -> Self:
        from vllm.lora.request import LoRARequest

        weights = cls(llm, on_weight_update)
        await llm.update_weight_version("0")
        if llm.vllm_config.lora_config:
            weights.lora_request = LoRARequest(ADAPTER_NAME, ADAPTER_ID, ADAPTER_NAME)
        return weights

    @property
    def cache_salt(self) -> str:
        return str(self.version)

    async def describe(self) -> Description:
        ranks = await self._ask(Loaded, "describe_weights")
        used = {spec.name: spec for rank in ranks for spec in rank.catalog.tensors}
        unused = sorted(set.intersection(*(set(rank.catalog.unused) for rank in ranks)))
        catalog = msgspec.structs.replace(
            ranks[0].catalog, tensors=[used[name] for name in sorted(used)], unused=unused
        )
        return Description(catalog, ranks[0].revision)

    async def adopt(self, catalog: Catalog, url: str, token: str) -> Holding:
        """Chooses how this engine is updated, or tells a new gateway where it stands."""
        async with self._write():
            if self._shards is None:
                self.updating = True
                await self._set_up(catalog, url, token)
            elif catalog.tensors != self._setup.catalog.tensors:
                raise WeightsError("the engine was set up for another weight store")
            self._setup = msgspec.structs.replace(self._setup, url=url, token=token)
            self._drop_staging()
            return Holding(self.version, self._digests, "patch" if self._setup.patching else "reload")

    async def stage(self, upload: str) -> str | None:
        """Readies an upload and proves it, changing nothing. Returns why it is refused, if it is."""
        async with self._writing:
            if self._staging is None or self._staging[0] != upload or _failed(self._staging[1]):
                self._drop_staging()
                self._staging = (upload, asyncio.create_task(self._stage(upload)))
            task = self._staging[1]
        await asyncio.wait([task])
        if task.cancelled():
            raise RuntimeError("another upload took the place of this one")
        if isinstance(refusal := task.exception(), WeightsError):
            return str(refusal)
        task.result()
        return None

    async def discard(self, upload: str) -> None:
        async with self._writing:
            if self._staging and self._staging[0] == upload:
                self._drop_staging()
                await self._llm.collective_rpc("discard_weights")

    async def commit(self, upload: str, version: int) -> None:
        async with self._write():
            assert self._staging and self._staging[0] == upload, "the upload is not staged"
            manifest = await self._staging[1]
            if not self._setup.patching:
                await self._in_background("write_host_copy")
            await self._swap(manifest.digests, version)

    async def replay(self, uploads: list[str], version: int) -> None:
        """Writes uploads straight in, and proves where they lead. Only while no samples run."""
        async with self._write():
            self._drop_staging()
            encoded = await asyncio.gather(*map(self._manifest, uploads))
            last = self._proved(encoded[-1], await self._load("replay_uploads", uploads, encoded))
            await self._swap(last.digests, version)

    async def check_adapter(self, upload: str) -> str | None:
        """What `stage` would say of an adapter. It needs no weights, so it works while they sleep."""
        async with self._writing:
            self._drop_staging()
            try:
                await self._load("try_adapter", await self._manifest(upload))
            except WeightsError as refusal:
                return str(refusal)
            finally:
                await self._llm.collective_rpc("discard_weights")
        return None

    async def release(self) -> None:
        """Before a sleep: ends any staging, which reads the weights, and frees its memory."""
        async with self._write():
            self._drop_staging()
            await self._llm.collective_rpc("release_staging")

    async def restore(self, discarded: bool) -> None:
        """Measures the weights again once they have woken, for the gateway to check."""
        async with self._write():
            self.updating = True
            digests = await self._ask(list[int], "restore_weights", discarded)
            if discarded and self._setup.patching:
                await self._swap(None, 0)
            self._note(digests)

    def _by_shard(self, digests: Iterable[list[int]]) -> Iterable[tuple[Shard, int]]:
        return zip(self._shards or (), chain(*digests), strict=True)

    def _note(self, measured: Iterable[list[int]]) -> None:
        if self.version == 0 and self._llm.vllm_config.load_config.load_format == "dummy":
            return
        tensors = self._setup.catalog.tensors
        digests = tensor_digests(len(tensors), self._by_shard(measured))
        if None in digests:
            raise WeightsError(f"the ranks' copies of {tensors[digests.index(None)].name} differ")
        self._digests = [digest or 0 for digest in digests]

    async def _set_up(self, catalog: Catalog, url: str, token: str) -> None:
        fits = await self._ask(Fit, "fit_weights", msgspec.msgpack.encode(catalog))
        doubt = next((fit.doubt for fit in fits if fit.doubt), None) or _uncovered(catalog, fits)
        if doubt:
            log.info("This engine reloads its weights, and does not patch them: %s", doubt)
        self._setup = Setup(catalog, doubt is None, url, token)
        ranks = await self._ask(Held, "set_up_weights", msgspec.msgpack.encode(self._setup))
        if doubt:
            copies = {host: path for rank in ranks for host, path in rank.host_copies.items()}
            await self._llm.collective_rpc("share_host_copy", args=(copies,))
            if changed := next(filter(None, await self._llm.collective_rpc("prove_reload")), None):
                raise WeightsError(f"vLLM cannot update this model: reloading the same weights changes {changed}")
        self._shards = [shard for rank in ranks for shard in rank.shards]
        self._note(rank.digests for rank in ranks)

    async def _stage(self, upload: str) -> Manifest:
        encoded = await self._manifest(upload)
        return self._proved(encoded, await self._load("stage_upload", upload, encoded))

    async def _manifest(self, upload: str) -> bytes:
        return await asyncio.to_thread(fetch, self._setup.url, self._setup.token, upload, MANIFEST)

    async def _load(self, method: str, *args: Any) -> list[Outcome]:
        outcomes = await self._in_background(method, self._setup.url, self._setup.token, *args)
        # A rank of a pipeline has only some of the layers.
        if unmatched := set.intersection(*(set(outcome.unmatched_modules) for outcome in outcomes)):
            raise WeightsError(f"the adapter's {min(unmatched)} matches no module that vLLM can adapt")
        return outcomes

    def _proved(self, encoded: bytes, outcomes: list[Outcome]) -> Manifest:
        manifest = msgspec.json.decode(encoded, type=Manifest)
        prove(self._setup.catalog, self._by_shard(outcome.digests for outcome in outcomes), manifest.digests)
        return manifest

    async def _swap(self, digests: list[int] | None, version: int) -> None:
        self.updating = not self._setup.patching or self._llm.vllm_config.device_config.device_type == "cpu"
        await self._llm.engine_core.call_utility_async("commit_weights", version, self._recompute)
        self.version, self._digests, self._staging = version, digests, None

    async def _in_background(self, method: str, *args: Any) -> list[Outcome]:
        started = time.monotonic()
        await self._llm.collective_rpc(method, args=args)
        while True:
            await asyncio.sleep(min(max((time.monotonic() - started) / 20, _POLL_S), _SLOWEST_POLL_S))
            replies = await self._llm.collective_rpc("weights_outcome")
            outcomes = [msgspec.msgpack.decode(reply, type=Outcome) for reply in replies if reply]
            if refusal := next((outcome.refusal for outcome in outcomes if outcome.refusal), None):
                raise WeightsError(refusal)
            if failure := next((outcome.failure for outcome in outcomes if outcome.failure), None):
                raise RuntimeError(failure)
            if len(outcomes) == len(replies):
                return outcomes

    async def _ask[T](self, kind: type[T], method: str, *args: Any) -> list[T]:
        return [msgspec.msgpack.decode(reply, type=kind) for reply in await self._llm.collective_rpc(method, args=args)]

    def _drop_staging(self) -> None:
        if self._staging:
            self._staging[1].cancel()
            self._staging = None

    @asynccontextmanager
    async def _write(self) -> AsyncIterator[None]:
        """After a write that did not end well, nothing is known about the weights."""
        async with self._writing:
            if self._failure:
                raise RuntimeError(f"an earlier weight update failed: {self._failure!r}")
            try:
                yield
            except BaseException as error:
                self._failure = error
                raise
            finally:
                self.updating = False


def _failed(task: asyncio.Task[Manifest]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


def _uncovered(catalog: Catalog, fits: list[Fit]) -> str | None:
    """Digests add up only if the ranks' distinct shards make up each tensor exactly."""
    words = [0] * len(catalog.tensors)
    for place, _, _, rows, columns in {shard for fit in fits for shard in fit.shards}:
        words[place] += rows * columns
    names = (spec.name for spec, held in zip(catalog.tensors, words, strict=True) if held != spec.words)
    return next((f"the ranks do not hold {name} exactly once" for name in names), None)
