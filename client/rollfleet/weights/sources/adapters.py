"""A PEFT model's active LoRA adapter, as `save_pretrained` would write it.

An adapter is refused when the model is more than its base and that adapter, since the fleet would sample otherwise.
"""

import json
from collections.abc import Iterator
from typing import Any

from torch import nn

from rollfleet.errors import WeightsError
from rollfleet.weights.sources.held import Part, Weight, instance_of
from rollfleet.weights.sources.tree import TUNER_LAYER, Tree, children

SAVED_PREFIX = "base_model.model."
INSTEAD = "Publish it to a fleet with no `lora` in its manifest, which takes merged weights"


def adapter_weights(tree: Tree) -> tuple[dict[str, Any], dict[str, Weight]]:
    """The adapter's configuration and its weights."""
    modules = dict(_named_modules(tree.model, ""))
    layers = {prefix: module for prefix, module in modules.items() if instance_of(module, *TUNER_LAYER)}
    active = sorted({name for layer in layers.values() if not layer.disable_adapters for name in layer.active_adapters})
    if len(active) != 1:
        raise WeightsError(f"a version holds one adapter, but {len(active)} are active {active}. {INSTEAD}")
    config = json.loads(json.dumps(tree.peft_configs[active[0]].to_dict(), default=sorted))
    if config["peft_type"] != "LORA":
        raise WeightsError(f"engines load only LoRA adapters, and this one is {config['peft_type']}. {INSTEAD}")
    for option in ("modules_to_save", "trainable_token_indices"):
        if config.get(option):
            raise WeightsError(f"engines cannot load an adapter with `{option}`. {INSTEAD}")

    parts = {
        prefix + name: part for prefix, module in modules.items() for name, part in tree.parameters(module).items()
    }
    holders = {prefix + holder for prefix, layer in layers.items() for holder in layer.adapter_layer_names}
    weights = {}
    for name, part in parts.items():
        holder, adapter, rest = _split(name, holders)
        if adapter == active[0]:
            weights[".".join([SAVED_PREFIX + holder, *rest])] = Weight(part.shape, (part,))
        elif adapter is None:
            _refuse_if_trained(name, part)
    return config, weights


def _named_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, module
    for name, child in children(module):
        yield from _named_modules(child, f"{prefix}{name}.")


def _split(name: str, holders: set[str]) -> tuple[str, str | None, list[str]]:
    """Takes `q.lora_A.default.weight` apart into the holder of adapters, the adapter's name, and the rest."""
    pieces = name.split(".")
    for at in range(len(pieces) - 1, 0, -1):
        if (holder := ".".join(pieces[:at])) in holders:
            return holder, pieces[at], pieces[at + 1 :]
    return name, None, []


def _refuse_if_trained(name: str, part: Part) -> None:
    if part.trained:
        raise WeightsError(f"{name} is being trained, but is not part of the adapter. {INSTEAD}")
