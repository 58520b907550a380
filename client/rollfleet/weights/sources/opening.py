"""Decides how each kind of thing that a trainer may publish is read."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rollfleet.errors import WeightsError
from rollfleet.weights.sources import folder
from rollfleet.weights.sources.adapters import adapter_weights
from rollfleet.weights.sources.base import Adapter, Source, Team
from rollfleet.weights.sources.held import Weight, is_sharded, part_of
from rollfleet.weights.sources.layout import Shapes, unchanged
from rollfleet.weights.sources.modules import module_weights
from rollfleet.weights.sources.named import Renamer, checked, converted
from rollfleet.weights.sources.ranks import team_of
from rollfleet.weights.sources.sharing import first_rank_tensors, own_tensors
from rollfleet.weights.sources.together import agreed
from rollfleet.weights.sources.tree import Tree
from rollfleet.weights.sources.units import Unit, steps_for, units_of

Share = Callable[[Sequence[Unit], Team], Iterator[tuple[str, Tensor]]]


def open_any(obj: Any, served: Shapes, adapters: bool, config: Mapping[str, Any] | None, shared: bool) -> Source:
    share = own_tensors if shared else first_rank_tensors
    if isinstance(obj, nn.Module):
        return _open_module(obj, served, adapters, share)
    renamer = Renamer(served, config)
    if isinstance(obj, str | os.PathLike):
        return _open_folder(Path(obj).expanduser(), renamer, adapters)
    if isinstance(obj, Tensor) or not isinstance(obj, Iterable):
        raise WeightsError(f"cannot publish a {type(obj).__name__}: give a module, named tensors or a folder")
    rest = checked(obj.items() if isinstance(obj, Mapping) else obj)
    first = list(islice(rest, 1))
    if any(map(is_sharded, obj.values() if isinstance(obj, Mapping) else dict(first).values())):
        return _open_sharded(list(chain(first, rest)), renamer, served, share)
    return Source(lambda: converted(chain(first, rest), renamer))


def _open_module(module: nn.Module, served: Shapes, adapters: bool, share: Share) -> Source:
    team, walkers = team_of(module), team_of(module, "walk")
    config = None
    with agreed(walkers):
        tree = Tree(module)
        if adapters and tree.peft_configs:
            config, weights = adapter_weights(tree)
            steps = unchanged({name: weight.shape for name, weight in weights.items()})
        else:
            weights = module_weights(tree)
            steps = steps_for(tree.model, weights, served)
        units = units_of(weights, steps, served if config is None else dict.fromkeys(weights, ()))
    if config is None:
        return Source(lambda: share(units, walkers), team=team)
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in first_rank_tensors(units, walkers)}
    return Source(adapter=Adapter(config, tensors), team=team)


def _open_folder(path: Path, renamer: Renamer, adapters: bool) -> Source:
    if not folder.holds_adapter(path):
        files = folder.checkpoint_tensors(path)
        return Source(lambda: converted(folder.read_checkpoint(files), renamer))
    if not adapters:
        raise WeightsError(f"{path} holds an adapter, but the fleet's manifest has no `lora`")
    return Source(adapter=folder.read_adapter(path))


def _open_sharded(pairs: list[tuple[str, Tensor]], renamer: Renamer, served: Shapes, share: Share) -> Source:
    team, walkers = team_of(dict(pairs)), team_of(dict(pairs), "walk")
    with agreed(walkers):
        weights: dict[str, Weight] = {}
        for name, tensor in pairs:
            if renamer.plain(name) in weights:
                raise WeightsError(f"{name} was given twice")
            weights[renamer.plain(name)] = Weight(tuple(tensor.shape), (part_of(tensor),))
        steps = {tuple(step.inputs): step for step in (renamer.step(name, w.shape) for name, w in weights.items())}
        if missing := [name for inputs in steps for name in inputs if name not in weights]:
            raise WeightsError(f"{missing[0]} is missing")
        units: list[Unit] = units_of(weights, list(steps.values()), served)
    return Source(lambda: share(units, walkers), team=team)
