"""A version as a checkpoint that transformers loads, written as a stream with one shard on disk at a time."""

import json
import tarfile
import tempfile
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import IO

from safetensors.torch import save_file

from rollfleet.weights.sources.folder import INDEX, SINGLE_FILE, checkpoint_tensors, read_checkpoint
from rollfleet_runtime.weights.adapter_files import write_adapter
from rollfleet_runtime.weights.base_model import SETTINGS_FILES, base_folder
from rollfleet_runtime.weights.rebuild import Rebuild, in_parts
from rollfleet_runtime.weights.records import Identity

_CHUNK = 1 << 20


def write_checkpoint(rebuild: Rebuild, output: IO[bytes]) -> None:
    identity, adapter = rebuild.identity, rebuild.manifest.adapter
    unused = identity.catalog.unused if identity.digests is not None else []
    base = base_folder(identity.model, identity.revision, weights=bool(unused))
    files = checkpoint_tensors(base) if unused else {}
    carried = dict(read_checkpoint({name: files[name] for name in unused}))
    carried_parts = in_parts((name, tensor.nbytes) for name, tensor in carried.items())
    count = len(rebuild.places) + len(carried_parts)
    shards = chain(
        (part.tensors for part in rebuild.parts()), ({name: carried[name] for name in part} for part in carried_parts)
    )
    with (
        tempfile.TemporaryDirectory(dir=rebuild.scratch) as made,
        tarfile.open(fileobj=output, mode="w|", dereference=True, bufsize=_CHUNK) as archive,
    ):
        archive.copybufsize = _CHUNK  # type: ignore[attr-defined]
        folder = Path(made)
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE
            weight_map |= dict.fromkeys(shard, name)
            save_file(shard, folder / name, metadata={"format": "pt"})
            (folder / name).chmod(0o644)
            archive.add(folder / name, name)
            (folder / name).unlink()
        if count > 1:
            total = identity.catalog.nbytes + sum(tensor.nbytes for tensor in carried.values())
            (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(_config(identity), indent=2))
        if adapter:
            write_adapter(adapter, rebuild.store.block, folder)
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
