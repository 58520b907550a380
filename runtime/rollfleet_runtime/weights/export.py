"""A version as a checkpoint that transformers loads, written as a stream with one shard on disk at a time."""

import json
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch
from safetensors.torch import save_file

from rollfleet.weights.sources.folder import INDEX, SINGLE_FILE, checkpoint_tensors, read_checkpoint
from rollfleet.wire.weights import AdapterUpload
from rollfleet_runtime.weights.adapter_files import write_adapter
from rollfleet_runtime.weights.base_model import SETTINGS_FILES, base_folder
from rollfleet_runtime.weights.host_copy import HostCopy
from rollfleet_runtime.weights.records import Identity
from rollfleet_runtime.weights.store import Store

_SHARD_BYTES = 512 << 20
_CHUNK = 1 << 20


def write_checkpoint(
    store: Store, identity: Identity, copy: HostCopy, adapter: AdapterUpload | None, scratch: str, output: IO[bytes]
) -> None:
    catalog = identity.catalog
    carried = catalog.unused if identity.digests is not None else []
    base = base_folder(identity.model, identity.revision, weights=bool(carried))
    tensors = dict(copy.tensors)
    if carried:
        files = checkpoint_tensors(base)
        tensors |= read_checkpoint({name: files[name] for name in carried})
    shards = list(_shards(tensors))
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    with (
        tempfile.TemporaryDirectory(dir=scratch) as made,
        tarfile.open(fileobj=output, mode="w|", dereference=True, bufsize=_CHUNK) as archive,
    ):
        archive.copybufsize = _CHUNK  # type: ignore[attr-defined]
        folder = Path(made)
        for name, shard in zip(names if len(shards) > 1 else [SINGLE_FILE], shards, strict=True):
            save_file(shard, folder / name, metadata={"format": "pt"})
            (folder / name).chmod(0o644)
            archive.add(folder / name, name)
            (folder / name).unlink()
        if len(shards) > 1:
            weight_map = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
            total = sum(tensor.nbytes for tensor in tensors.values())
            (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(_config(identity), indent=2))
        if adapter:
            write_adapter(adapter, store.block, folder)
        settings = {file.name: file for pattern in SETTINGS_FILES for file in base.glob(pattern) if file.is_file()}
        settings = {name: file for name, file in settings.items() if not name.endswith(".index.json")}
        for name, file in (settings | {file.name: file for file in folder.iterdir()}).items():
            archive.add(file, name)


def _config(identity: Identity) -> dict[str, object]:
    """The model's config, naming the dtype that was served, which may not be its checkpoint's."""
    config = dict(identity.catalog.config)
    if "quantization_config" not in config:
        sizes: Counter[str] = Counter()
        for spec in identity.catalog.tensors:
            sizes[spec.dtype] += spec.nbytes
        config.pop("torch_dtype", None)
        config["dtype"] = sizes.most_common(1)[0][0]
    return config


def _shards(tensors: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
