"""Tensors as a trainer holds them: described at once, and made whole only when their turn comes."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def instance_of(obj: object, module: str, name: str) -> bool:
    """`isinstance` for a class that is slow to import, or not installed. Nobody has an instance without its module."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


@dataclass(frozen=True, eq=False)
class Part:
    """One of the trainer's tensors. If it is spread over ranks, all of them must call `whole` together."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    trained: bool
    whole: Callable[[], Tensor]
    gathered_on: torch.device | None = None

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class Weight:
    """A tensor of the model as if nothing were wrapped around it. `build` makes it from its whole `parts`."""

    shape: tuple[int, ...]
    parts: tuple[Part, ...]
    build: Callable[[Sequence[Tensor]], Tensor] = lambda tensors: tensors[0]
    is_buffer: bool = False


def is_sharded(tensor: object) -> bool:
    return instance_of(tensor, "torch.distributed.tensor", "DTensor")


def part_of(tensor: Any) -> Part:
    """A plain tensor, or a DTensor as FSDP2 and tensor parallelism make them."""
    if not is_sharded(tensor):
        return Part(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, tensor.detach)
    offloaded = tensor.device.type != tensor.device_mesh.device_type
    device = torch.device(tensor.device_mesh.device_type) if offloaded else tensor.device
    return Part(
        tuple(tensor.shape),
        tensor.dtype,
        tensor.requires_grad,
        lambda: tensor.detach().to(device).full_tensor(),
        device,
    )


def flat_parts(handle: Any) -> dict[tuple[torch.nn.Module, str], Part]:
    """The parameters that FSDP1 has flattened into one, by their module and name.

    They are read from the shards: `summon_full_params` would gather a whole unit, which may be the whole model.
    """
    flat = handle.flat_param
    offsets = zip(accumulate(flat._numels_with_padding, initial=0), flat._is_padding_mask, strict=False)
    starts = [start for start, is_padding in offsets if not is_padding]
    parts = {
        (info.module, info.param_name): _flat_part(handle, index, starts[index])
        for index, info in enumerate(flat._param_infos)
    }
    for info in flat._shared_param_infos:
        parts[info.module, info.param_name] = parts[info.prim_module, info.prim_param_name]
    return parts


def _flat_part(handle: Any, index: int, start: int) -> Part:
    flat = handle.flat_param
    shape, strides = flat._shapes[index], flat._strides[index]
    trained = (flat._params[index] if flat._params else flat).requires_grad
    # After a forward pass the flat parameter may be a gathered, low-precision copy. The optimizer updates this one.
    shard: Tensor = getattr(flat, "_local_shard", flat).detach()
    end, width = start + shape.numel(), shard.numel()
    if not handle.uses_sharded_strategy:
        return Part(tuple(shape), shard.dtype, trained, lambda: shard[start:end].as_strided(shape, strides))

    def gather() -> Tensor:
        whole = torch.empty(shape.numel(), dtype=shard.dtype, device=handle.device)
        for rank in range(start // width, -(-end // width)):
            low, high = max(start, rank * width), min(end, (rank + 1) * width)
            piece = whole[low - start : high - start]
            if rank == handle.rank:
                piece.copy_(shard[low - rank * width : high - rank * width])
            dist.broadcast(piece, dist.get_global_rank(handle.process_group, rank), handle.process_group)
        return whole.as_strided(shape, strides)

    return Part(tuple(shape), shard.dtype, trained, gather, handle.device)
