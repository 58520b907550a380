"""Turns whatever a trainer holds into (checkpoint name, tensor) pairs.

torch is imported only when a source is opened, so that `folder` can be used without it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollfleet.weights.sources.base import Adapter, Source, Team

if TYPE_CHECKING:
    from rollfleet.wire.weights import TensorSpec

__all__ = ["Adapter", "Source", "Team", "open_source", "team_of"]


def open_source(
    obj: Any,
    served: Mapping[str, TensorSpec],
    adapters: bool,
    config: Mapping[str, Any] | None = None,
    *,
    shared: bool = True,
) -> Source:
    """Opens a module, a mapping or iterable of named tensors, or a checkpoint or adapter folder.

    `config` is the served model's config.json. With it, named tensors may be laid out as a module holds them.
    Unless the tensors are `shared` among the ranks, rank 0 gets them all. A `Source` is already open.
    """
    from rollfleet.weights.sources.opening import open_any

    if isinstance(obj, Source):
        return obj
    return open_any(obj, {name: tuple(spec.shape) for name, spec in served.items()}, adapters, config, shared)


def team_of(obj: Any) -> Team:
    """The ranks that publish a module or a mapping together, known before it is opened."""
    from rollfleet.weights.sources import ranks

    return obj.team if isinstance(obj, Source) else ranks.team_of(obj)
