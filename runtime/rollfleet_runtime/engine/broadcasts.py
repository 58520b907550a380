"""The receiving end of vLLM's NCCL weight transfer, with vLLM's own communicator and packing."""

import os
import pickletools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistError

from rollfleet.errors import InvalidRequestError
from rollfleet_runtime.nccl.messages import InitInfo, UpdateInfo

_UNIQUE_ID_BYTES = 128
_FIRST_BROADCAST = "broadcast_from/0/0"
# A trainer whose own end has failed keeps its error to itself until the receiver has answered.
_MEETING_S = 60


class BroadcastGroup:
    def __init__(self, info: InitInfo, shares_host: bool) -> None:
        """All that can be checked is checked before the rendezvous: after it, a trainer waits with no deadline."""
        if not torch.cuda.is_available():
            raise InvalidRequestError("An NCCL broadcast needs a GPU for its receiver, and this fleet has none.")
        if shares_host:
            # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            os.environ["NCCL_HOSTID"] = "rollfleet-receiver"
        # NCCL's errors have no cause unless it prints one.
        os.environ.setdefault("NCCL_DEBUG", "WARN")
        from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group

        require_nccl()
        torch.cuda.set_device(gpu := torch.cuda.device_count() - 1)
        self._info = info
        self._rendezvous, unique_id = meet_trainer(info)
        self._group = uid_init_process_group(unique_id, info.rank_offset, info.world_size, gpu)

    def receive(self, update: UpdateInfo, take: Callable[[list[tuple[str, Tensor]]], None]) -> None:
        from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_consumer

        if update.src >= self._info.rank_offset:
            raise InvalidRequestError(f"src must be one of the trainer's {self._info.rank_offset} ranks.")
        device = self._group.device
        described = [
            (name, (shape, getattr(torch, dtype)))
            for name, shape, dtype in zip(update.names, update.shapes, update.dtype_names, strict=True)
        ]
        if self._info.packed:
            sizes = self._info.packed_buffer_size_bytes, self._info.packed_num_buffers
            packed_nccl_broadcast_consumer(iter(described), self._group, update.src, take, *sizes, device)
        else:
            for name, (shape, dtype) in described:
                tensor = torch.empty(shape, dtype=dtype, device=device)
                self._group.broadcast(tensor, src=update.src, stream=torch.cuda.current_stream())
                take([(name, tensor)])
        torch.cuda.synchronize()


def require_nccl() -> None:
    from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

    try:
        NCCLLibrary()
    except (OSError, AttributeError) as error:
        raise InvalidRequestError(
            f"vLLM cannot use this NCCL: {error}. It needs 2.29.7 or later: install the PyTorch that vLLM asks for."
        ) from None


def meet_trainer(info: InitInfo, patience_s: int = _MEETING_S) -> tuple[Any, bytes]:
    """Joins the trainer's rendezvous, and gives it with NCCL's id for the group.

    The id comes pickled, and vLLM would load that. Here its bytes are picked out, and nothing in it is run.
    """
    from vllm.distributed.utils import StatelessProcessGroup

    place = info.master_address, info.master_port
    try:
        rendezvous = StatelessProcessGroup.create(*place, info.rank_offset, info.world_size, store_timeout=patience_s)
    except DistError as error:
        raise InvalidRequestError(f"Cannot reach the trainer's rendezvous at {place[0]}:{place[1]}: {error}") from None
    try:
        values = [value for _, value, _ in pickletools.genops(rendezvous.store.get(_FIRST_BROADCAST))]
        (unique_id,) = [value for value in values if isinstance(value, bytes) and len(value) == _UNIQUE_ID_BYTES]
    except (ValueError, DistError) as error:
        raise InvalidRequestError(
            f"The trainer's rendezvous did not give an NCCL id: {error}. Can the trainer's vLLM load its NCCL?"
        ) from None
    return rendezvous, unique_id
