"""Turns whatever a trainer holds into (checkpoint name, tensor) pairs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollfleet.errors import WeightsError
from rollfleet.weights.sources import folder
from rollfleet.weights.sources.base import Adapter, Source, Team

if TYPE_CHECKING:
    from rollfleet.wire.weights import TensorSpec

__all__ = ["Adapter", "Source", "Team", "open_source"]


def open_source(obj: Any, served: Mapping[str, TensorSpec], adapters: bool) -> Source:
    """Opens a module, a mapping or iterable of named tensors, or a checkpoint or adapter folder."""
    import torch  # Here, so that `folder` can be imported without it.

    if isinstance(obj, str | os.PathLike):
        path = Path(obj)
        if folder.holds_adapter(path):
            return Source(adapter=folder.read_adapter(path))
        files = folder.checkpoint_tensors(path)
        return Source(lambda: folder.read_checkpoint(files))
    if isinstance(obj, torch.nn.Module):
        state = obj.state_dict(keep_vars=True)
        kept = {id(tensor) for name, tensor in state.items() if name in served}
        obj = {name: tensor for name, tensor in state.items() if name in served or id(tensor) not in kept}
    if isinstance(obj, Mapping):
        obj = obj.items()
    if not isinstance(obj, Iterable):
        raise WeightsError(f"cannot publish a {type(obj).__name__}")
    return Source(lambda: ((name, tensor.detach()) for name, tensor in obj))
