"""The methods that an engine's actor calls on each of its ranks. vLLM runs them between steps."""

import os
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch

from rollfleet.errors import WeightsError
from rollfleet.weights.anonymous_files import anonymous_file
from rollfleet.weights.kernels import digest_of
from rollfleet.weights.kernels.cpu import THREADS
from rollfleet.weights.regions import Region
from rollfleet.weights.sources.folder import checkpoint_tensors, read_checkpoint
from rollfleet.wire.weights import Catalog
from rollfleet_runtime.engine.weights.adapter_slot import AdapterSlot
from rollfleet_runtime.engine.weights.checkpoint import catalog_of
from rollfleet_runtime.engine.weights.fetching import fetch
from rollfleet_runtime.engine.weights.geometry import NotPatchableError, regions_of
from rollfleet_runtime.engine.weights.loading import traced_loading
from rollfleet_runtime.engine.weights.messages import Fit, Held, Loaded, Outcome, Setup
from rollfleet_runtime.weights.host_copy import HostCopy
from rollfleet_runtime.weights.records import Manifest
from rollfleet_runtime.weights.replica import Replica, Staged
from rollfleet_runtime.weights.staging_area import StagingArea

_CPU = torch.device("cpu")
_MANIFEST = msgspec.json.Decoder(Manifest)


@dataclass
class _Next:
    """What the next swap does."""

    staged: Staged | None = None
    changes_weights: bool = False
    adapter: Any = None


class RankWeights:
    """Mixed into vLLM's worker class, whose attributes these are."""

    vllm_config: Any
    model_runner: Any
    device: torch.device
    local_rank: int

    _replica: Replica | None = None
    _host_copy: HostCopy | None = None
    _area: StagingArea | None = None
    _slot: AdapterSlot | None = None
    _work: Future[Outcome]

    def load_model(self, **options: Any) -> None:
        with traced_loading(self.vllm_config) as self._loading:
            super().load_model(**options)  # type: ignore[misc]
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="weights")
        self._cancelled = threading.Event()
        self._next = _Next()

    def staging_bytes(self) -> int:
        return 0

    def describe_weights(self) -> bytes:
        checkpoint = self._loading.checkpoint
        catalog = catalog_of(checkpoint, self._loading.trace, self.vllm_config.model_config.dtype)
        return msgspec.msgpack.encode(Loaded(catalog, checkpoint.revision))

    def fit_weights(self, encoded: bytes) -> bytes:
        catalog = msgspec.msgpack.decode(encoded, type=Catalog)
        self._loading.check_against(catalog)
        try:
            self._regions: list[Region] = regions_of(self._loading.trace, catalog, self.device)
        except NotPatchableError as doubt:
            return msgspec.msgpack.encode(Fit(str(doubt)))
        return msgspec.msgpack.encode(Fit(None, [region.shard for region in self._regions]))

    def set_up_weights(self, encoded: bytes) -> bytes:
        setup = msgspec.msgpack.decode(encoded, type=Setup)
        self._catalog = setup.catalog
        copies = {}
        if setup.patching:
            threads = max(THREADS // self.vllm_config.parallel_config.local_world_size, 2)
            self._area = StagingArea(self.device, self.staging_bytes())
            self._replica = Replica(setup.catalog, self._regions, self._area, threads)
        elif self.local_rank == 0:
            # One copy for all of a host's ranks, in memory that no size of /dev/shm limits.
            descriptor = anonymous_file("rollfleet-weights")
            self._host_copy = HostCopy.whole(setup.catalog, descriptor)
            if not self._loading.checkpoint.dummy:
                self._host_copy.load(checkpoint_tensors(self._loading.checkpoint.folder))
            self._replica = Replica(setup.catalog, self._host_copy.regions(), StagingArea(_CPU))
            copies[socket.gethostname()] = f"/proc/{os.getpid()}/fd/{descriptor}"
        if self.vllm_config.lora_config:
            self._slot = AdapterSlot(self.model_runner.lora_manager, setup.catalog)
        held = Held(self._replica.shards, self._replica.measure(), copies) if self._replica else Held([], [])
        return msgspec.msgpack.encode(held)

    def share_host_copy(self, paths: dict[str, str]) -> None:
        if self._host_copy is None:
            self._host_copy = HostCopy.whole(self._catalog, os.open(paths[socket.gethostname()], os.O_RDWR))

    def prove_reload(self) -> str | None:
        """vLLM reloads some layers into another layout than it loads them. Names a weight that a reload changes."""
        if self._loading.checkpoint.dummy or not self._host_copy:
            return None
        model = self.model_runner.get_model()
        fresh = _fingerprints(model)
        self._reload(self._host_copy.tensors)
        if self._slot:
            self._slot.reinstall()
        reloaded = _fingerprints(model)
        return next((name for name in fresh if reloaded.get(name) != fresh[name]), None)

    def stage_upload(self, url: str, token: str, upload: str, encoded: bytes) -> None:
        self.discard_weights()
        cancelled, upcoming, read = self._cancelled, self._next, partial(fetch, url, token)

        def stage() -> Outcome:
            manifest = _MANIFEST.decode(encoded)
            upcoming.changes_weights = bool(manifest.blocks)
            if self._replica:
                upcoming.staged = self._replica.stage(manifest.blocks, partial(read, upload), cancelled)
            digests = upcoming.staged.digests if upcoming.staged else []
            return Outcome(digests, self._load_adapter(manifest, read, upcoming))

        self._begin(stage)

    def replay_uploads(self, url: str, token: str, uploads: list[str], encoded: list[bytes]) -> None:
        self.discard_weights()
        upcoming, read = self._next, partial(fetch, url, token)

        def replay() -> Outcome:
            for upload, manifest in zip(uploads, map(_MANIFEST.decode, encoded), strict=True):
                upcoming.changes_weights |= bool(manifest.blocks)
                if self._replica:
                    self._replica.replay(manifest.blocks, partial(read, upload))
            digests = self._replica.measure() if self._replica else []
            return Outcome(digests, self._load_adapter(manifest, read, upcoming))

        self._begin(replay)

    def try_adapter(self, url: str, token: str, encoded: bytes) -> None:
        self.discard_weights()
        self._begin(
            lambda: Outcome([], self._load_adapter(_MANIFEST.decode(encoded), partial(fetch, url, token), _Next()))
        )

    def write_host_copy(self) -> None:
        def write() -> Outcome:
            self._write_staged()
            return Outcome()

        self._begin(write)

    def weights_outcome(self) -> bytes | None:
        if not self._work.done():
            return None
        if (error := self._work.exception()) is None:
            return msgspec.msgpack.encode(self._work.result())
        refused = isinstance(error, WeightsError)
        return msgspec.msgpack.encode(Outcome(refusal=str(error)) if refused else Outcome(failure=repr(error)))

    def discard_weights(self) -> None:
        self._cancelled.set()
        self._cancelled, self._next = threading.Event(), _Next()

    def swap_weights(self) -> None:
        """Runs while the scheduler is paused."""
        self._write_staged()
        if self._host_copy and self._next.changes_weights:
            self._reload(self._host_copy.tensors)
        if self._slot:
            self._slot.install(self._next.adapter)
        self._next = _Next()

    def release_staging(self) -> None:
        self.discard_weights()
        self._thread.submit(bool).result()
        if self._area and self.device.type == "cuda":
            self._area.resize(0)
            torch.cuda.empty_cache()

    def restore_weights(self, discarded: bool) -> bytes:
        """Once they were discarded, a host copy gives back the version held, and the checkpoint version 0."""
        checkpoint = self._loading.checkpoint
        if discarded and self._host_copy:
            self._reload(self._host_copy.tensors)
        elif discarded and checkpoint.dummy:
            blank = {spec.name: torch.zeros(()).expand(spec.shape) for spec in self._catalog.tensors}
            self._reload(blank)
        elif discarded:
            self._reload(dict(read_checkpoint(checkpoint_tensors(checkpoint.folder))))
        if self._slot and discarded:
            self._slot.reinstall()
        if self._area:
            self._area.resize(self.staging_bytes())
        return msgspec.msgpack.encode(self._replica.measure() if self._replica else [])

    def _load_adapter(self, manifest: Manifest, read: Callable[[str, str], bytes], upcoming: _Next) -> list[str]:
        """Gives those of its modules that match none of this rank's."""
        if not manifest.adapter:
            return []
        if self._slot is None:
            raise WeightsError("this version has an adapter, but the manifest has no `lora`")
        upcoming.adapter = self._slot.load(manifest.adapter, read)
        return self._slot.unmatched(upcoming.adapter)

    def _reload(self, tensors: Mapping[str, torch.Tensor]) -> None:
        tied = self._catalog.tied
        names = ((spec.name, tied.get(spec.name, spec.name)) for spec in self._loading.checkpoint.tensors)
        weights = ((name, tensors[own]) for name, own in names if own in tensors)
        self.reload_weights(weights_iterator=weights)  # type: ignore[attr-defined]

    def _write_staged(self) -> None:
        if self._replica and self._next.staged and self._next.changes_weights:
            self._replica.commit(self._next.staged)
        self._next.staged = None

    def _begin(self, work: Callable[[], Outcome]) -> None:
        def on_this_device() -> Outcome:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            return work()

        self._work = self._thread.submit(on_this_device)


def _fingerprints(model: torch.nn.Module) -> dict[str, int]:
    return {name: digest_of(weight.detach()) for name, weight in model.named_parameters()}
