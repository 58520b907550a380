"""Memory that two processes share: a sealed anonymous file on the host, or CUDA IPC on a GPU.

Neither has a name, so neither can be left behind by a process that is killed.
"""

import ctypes
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rollfleet.errors import InvalidRequestError, UnavailableError
from rollfleet.weights.anonymous_files import anonymous_file, seal_at_size
from rollfleet.weights.handover.protocol import SLOTS

IPC_HANDLE_BYTES = 64


@dataclass(frozen=True)
class Bucket:
    """`slots` has a row of bytes for each slot. Nothing may use it after `close`."""

    slots: Tensor
    close: Callable[[], object] = lambda: None

    def settle(self) -> None:
        """Waits for this process's reads and writes, before the other is told that it may go on."""
        if self.slots.is_cuda:
            torch.cuda.synchronize(self.slots.device)


def shared_memory(slot_bytes: int) -> int:
    """A file descriptor. Its size is sealed, since shrinking it would crash the process that reads it."""
    descriptor = anonymous_file("rollfleet-handover")
    seal_at_size(descriptor, SLOTS * slot_bytes)
    return descriptor


def map_shared_memory(descriptor: int) -> Bucket:
    return Bucket(torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8).view(SLOTS, -1))


def gpu_identity(device: torch.device) -> str:
    """The same in every process, whichever GPUs each can see."""
    return str(torch.cuda.get_device_properties(device).uuid)


def export_gpu_bucket(identity: str, slot_bytes: int) -> tuple[Bucket, bytes]:
    """Allocates outside torch, whose expandable segments have no IPC handles."""
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    device = next((device for device in devices if gpu_identity(device) == identity), None)
    if device is None:
        raise InvalidRequestError(f"the fleet's processes on this host cannot see the trainer's GPU {identity[:64]}")
    pointer = _call(device, "cuMemAlloc", SLOTS * slot_bytes)
    handle = _call(device, "cuIpcGetMemHandle", pointer)
    slots = _as_tensor(pointer, device, slot_bytes).zero_()
    bucket = Bucket(slots, lambda: _call(device, "cuMemFree", pointer))
    bucket.settle()
    return bucket, ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES)


def import_gpu_bucket(handle_bytes: bytes, device: torch.device, slot_bytes: int) -> Bucket:
    from cuda.bindings import driver

    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), handle_bytes.ljust(IPC_HANDLE_BYTES), IPC_HANDLE_BYTES)
    pointer = _call(device, "cuIpcOpenMemHandle", handle, int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
    return Bucket(_as_tensor(pointer, device, slot_bytes), lambda: _call(device, "cuIpcCloseMemHandle", pointer))


def _call(device: torch.device, function: str, *arguments: Any) -> Any:
    from cuda.bindings import driver

    with torch.cuda.device(device):
        torch.cuda.synchronize()  # Also makes the device's context this thread's, which the driver needs.
        status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise UnavailableError(f"the hand-over by CUDA IPC failed: {function} gave {status.name}")
    return results[0] if results else None


def _as_tensor(pointer: Any, device: torch.device, slot_bytes: int) -> Tensor:
    interface = {"shape": (SLOTS, slot_bytes), "typestr": "|u1", "data": (int(pointer), False), "version": 2}
    with torch.cuda.device(device):
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
