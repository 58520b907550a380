"""Checkpoint and adapter folders. Only safetensors are read: loading a pickle runs whatever code is in it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from rollfleet.errors import WeightsError
from rollfleet.weights.sources.base import Adapter

if TYPE_CHECKING:
    from torch import Tensor

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp")


def checkpoint_tensors(folder: str | Path) -> Mapping[str, Path]:
    """The file that holds each tensor of a checkpoint. Reads only headers, and needs no torch."""
    folder = Path(folder)
    if not folder.is_dir():
        raise WeightsError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    # transformers looks in the same order, so a stale index beside a newer single file means the same to both.
    if (folder / SINGLE_FILE).exists():
        return _tensors_in([folder / SINGLE_FILE])
    if (folder / INDEX).exists():
        return _indexed_tensors(folder)
    if files := sorted(path for path in folder.glob("[!.]*.safetensors") if path.name != ADAPTER_FILE):
        return _tensors_in(files)
    raise _no_safetensors(folder, "model weights")


def read_checkpoint(files: Mapping[str, Path]) -> Iterator[tuple[str, Tensor]]:
    """Yields tensors one at a time, mapped from one open file at a time."""
    for path, names in groupby(sorted(files, key=files.__getitem__), key=files.__getitem__):
        with _opened(path, "pt") as file:
            for name in names:
                yield name, file.get_tensor(name)


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def read_adapter(folder: Path) -> Adapter:
    if not (folder / ADAPTER_FILE).exists():
        raise _no_safetensors(folder, ADAPTER_FILE)
    return Adapter(_read_json(folder / ADAPTER_CONFIG), dict(read_checkpoint(_tensors_in([folder / ADAPTER_FILE]))))


def _tensors_in(paths: list[Path]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in paths:
        with _opened(path, "numpy") as file:
            for name in file.offset_keys():
                if files.setdefault(name, path) != path:
                    raise WeightsError(f"{name} is in both {files[name]} and {path}, and no {INDEX} says which to use")
    return files


def _indexed_tensors(folder: Path) -> dict[str, Path]:
    index = folder / INDEX
    weight_map = _read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise WeightsError(f"{index} has no `weight_map` from tensor names to file names")
    held = {}
    for file in sorted(set(weight_map.values())):
        # Judged by name, since the hub's cache makes every file a link to somewhere else.
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise WeightsError(f"{index} names {file}, which is outside the folder")
        held[file] = _tensors_in([folder / file])
    for name, file in weight_map.items():
        if name not in held[file]:
            raise WeightsError(f"{index} says that {name} is in {file}, but it is not")
    return {name: folder / file for name, file in weight_map.items()}


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework) as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise WeightsError(f"{path} is not a whole, readable safetensors file: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise WeightsError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise WeightsError(f"{path} does not hold a JSON object")
    return content


def _no_safetensors(folder: Path, wanted: str) -> WeightsError:
    if pickles := sorted(path.name for pattern in PICKLES for path in folder.glob(pattern)):
        return WeightsError(
            f"{folder} has no {wanted} in safetensors format, and pickles ({pickles[0]}) are never loaded"
        )
    return WeightsError(f"{folder} has no {wanted} in safetensors format")
