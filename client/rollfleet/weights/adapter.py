"""Checks a LoRA adapter against the served model, and packs it as PEFT would save it."""

import re
from collections.abc import Mapping

import safetensors.torch
import torch

from rollfleet.errors import WeightsError
from rollfleet.wire.weights import Catalog, Served

_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.weight)?")


def pack_adapter(tensors: Mapping[str, torch.Tensor], served: Served) -> bytes:
    if served.max_lora_rank is None:
        raise WeightsError("this fleet takes no adapters: add `lora` to its manifest, or publish merged weights")
    # PEFT also saves the frozen embeddings that an adapter targets.
    factors = {name: tensor for name, tensor in tensors.items() if not name.endswith(".base_layer.weight")}
    if not factors:
        raise WeightsError("the adapter has no tensors")
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in factors.items()}
    for name, tensor in copies.items():
        if not tensor.isfinite().all():
            raise WeightsError(f"{name} holds NaN or infinity")
    shapes = {name: list(tensor.shape) for name, tensor in copies.items()}
    check_factors(shapes, served, served.max_lora_rank)
    return safetensors.torch.save(copies)


def check_factors(shapes: Mapping[str, list[int]], catalog: Catalog, max_rank: int) -> None:
    """vLLM pads a factor that is too small and fails on one that is too large, so sizes are checked before it loads."""
    weights = {spec.name: spec.shape for spec in catalog.tensors}
    weights |= {name: weights[source] for name, source in catalog.tied.items()}
    modules: dict[str, dict[str, list[int]]] = {}
    for name, shape in shapes.items():
        if not (factor := _FACTOR.fullmatch(name)):
            raise WeightsError(f"{name} is not a LoRA factor, and an adapter can serve nothing else")
        modules.setdefault(factor["module"], {})[factor["side"]] = shape
    for module, factors in modules.items():
        a, b = factors.get("A", []), factors.get("B", [])
        if len(a) != 2 or len(b) != 2 or a[0] != b[1]:
            raise WeightsError(f"{module} needs factors A and B of one rank, but has the shapes {a} and {b}")
        # Stacked experts share one pair of factors, and packed weights have other shapes. vLLM judges those.
        if (weight := weights.get(f"{module}.weight")) is None:
            continue
        if a[0] > max_rank:
            raise WeightsError(f"{module} has rank {a[0]}, but the manifest's lora.maxRank is {max_rank}")
        if sorted([b[0], a[1]]) != sorted(weight):
            raise WeightsError(f"the factors of {module} give {[b[0], a[1]]}, but its weight is {list(weight)}")
