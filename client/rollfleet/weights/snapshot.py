"""The trainer's copy of what it last published, held as windows: flat buffers of tensors laid end to end."""

import mmap
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch

from rollfleet.wire.weights import Span, TensorSpec

Placement = Literal["auto", "device", "host", "disk"]
Layout = tuple[Span, ...]

_SPARE_SHARE = 0.1
# Before a first step, the peak knows nothing of gradients, optimizer state or activations.
_UNSEEN_TRAINING_FACTOR = 10


@dataclass
class Snapshot:
    tensors: list[TensorSpec] = field(default_factory=list)
    windows: dict[Layout, torch.Tensor] = field(default_factory=dict)
    digests: dict[int, int] = field(default_factory=dict)

    def bytes_on(self, device: torch.device) -> int:
        return sum(window.nbytes for window in self.windows.values() if window.device == device)


def keeper(
    placement: Placement, device: torch.device, size: int, last: Snapshot
) -> Callable[[torch.Tensor], torch.Tensor]:
    """What moves a window to where the snapshot is kept. `size` is that of the whole snapshot."""
    if placement == "disk":
        return _to_disk
    if device.type != "cuda" or placement == "device" or (placement == "auto" and _has_room(device, size, last)):
        return lambda window: window
    if placement == "auto" and not last.windows:
        # Pinning is slow, and this snapshot may yet move to the device.
        return torch.Tensor.cpu
    return lambda window: window.to("cpu", non_blocking=True)


def _has_room(device: torch.device, size: int, last: Snapshot) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    room = free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
    needed = size - last.bytes_on(device) if last.windows else size * _UNSEEN_TRAINING_FACTOR
    return room - needed >= total * _SPARE_SHARE


def _to_disk(window: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryFile() as file:
        file.write(window.cpu().numpy().data)
        file.flush()
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=window.dtype)
