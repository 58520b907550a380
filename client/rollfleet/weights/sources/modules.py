"""The weights of a module under its own names, with any PEFT layers merged in. The trainer's tensors are only read."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollfleet.weights.sources.held import Part, Weight, instance_of
from rollfleet.weights.sources.tree import TUNER_LAYER, Tree, children, own_class


def module_weights(tree: Tree) -> dict[str, Weight]:
    return dict(_weights(tree, tree.model, ""))


def _weights(tree: Tree, module: nn.Module, prefix: str) -> Iterator[tuple[str, Weight]]:
    if instance_of(module, *TUNER_LAYER):
        parts = tuple(dict.fromkeys(_parts_below(tree, module)))
        for name, weight in _weights(tree, _base_layer(module), ""):
            yield prefix + name, Weight(weight.shape, parts, partial(_merged, tree, module, name, parts))
        return
    for name, part in tree.parameters(module).items():
        yield prefix + name, Weight(part.shape, (part,))
    for name, part in tree.buffers(module).items():
        yield prefix + name, Weight(part.shape, (part,), is_buffer=True)
    for name, child in children(module):
        yield from _weights(tree, child, f"{prefix}{name}.")


def _base_layer(layer: nn.Module) -> nn.Module:
    while instance_of(layer, *TUNER_LAYER):
        layer = dict(children(layer))["base_layer"]
    return layer


def _parts_below(tree: Tree, module: nn.Module) -> Iterator[Part]:
    yield from (tree.parameters(module) | tree.buffers(module)).values()
    for _, child in children(module):
        yield from _parts_below(tree, child)


@torch.no_grad()
def _merged(tree: Tree, layer: nn.Module, name: str, parts: Sequence[Part], tensors: Sequence[Tensor]) -> Tensor:
    """Has PEFT merge a copy of one layer, so that each of its methods is merged in its own way."""
    layer_copy = _copied(tree, layer, dict(zip(parts, tensors, strict=True)))
    # Under autocast, the product of the adapter's matrices would be rounded before it is added.
    with torch.autocast(tensors[0].device.type, enabled=False):
        while instance_of(layer_copy, *TUNER_LAYER):
            if layer_copy.disable_adapters and layer_copy.merged:
                layer_copy.unmerge()
            elif not layer_copy.disable_adapters and not layer_copy.merged:
                layer_copy.merge()
            layer_copy = layer_copy.base_layer
    merged: Tensor = layer_copy.state_dict()[name]
    return merged


def _copied(tree: Tree, module: nn.Module, whole: dict[Part, Tensor]) -> Any:
    """The module with whole tensors of its own, and no wrappers or hooks."""
    duplicate = object.__new__(own_class(module))
    vars(duplicate).update({k: copy.copy(v) if isinstance(v, list | dict) else v for k, v in vars(module).items()})
    nn.Module.__init__(duplicate)
    for name, part in tree.parameters(module).items():
        vars(duplicate).pop(name, None)  # Where FSDP1 leaves its views.
        duplicate._parameters[name] = nn.Parameter(whole[part].clone(), requires_grad=False)
    for name in module._parameters:
        duplicate._parameters.setdefault(name, None)
    duplicate._buffers.update({name: whole[part].clone() for name, part in tree.buffers(module).items()})
    duplicate._modules.update({name: _copied(tree, child, whole) for name, child in children(module)})
    return duplicate
