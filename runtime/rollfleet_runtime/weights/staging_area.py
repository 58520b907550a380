"""Where decoded values wait for a commit."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollfleet.weights.regions import from_numpy

_ALIGNMENT = 256


class StagingArea:
    """On a GPU: a buffer of fixed size, then pinned host memory. Staging never competes with vLLM for the device."""

    def __init__(self, device: torch.device, size: int = 0) -> None:
        self.device = device
        self._lock = threading.Lock()
        self.resize(size)

    def resize(self, size: int) -> None:
        self._buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._used = 0

    def clear(self) -> None:
        self._used = 0

    def place(self, arrays: Sequence[NDArray[Any]]) -> Sequence[torch.Tensor]:
        """Arrays of one type, moved in one copy."""
        if self.device.type != "cuda" or not arrays:
            # A view would keep the whole block alive.
            return [from_numpy(array.copy()) for array in arrays]
        joined = from_numpy(np.concatenate(arrays) if len(arrays) > 1 else arrays[0])
        with self._lock:
            start = self._used
            fits = start + joined.nbytes <= len(self._buffer)
            if fits:
                self._used += -(-joined.nbytes // _ALIGNMENT) * _ALIGNMENT
        if fits:
            placed = self._buffer[start : start + joined.nbytes].view(joined.dtype).copy_(joined)
        else:
            placed = torch.empty_like(joined, pin_memory=True)
            placed.numpy()[:] = joined.numpy()
        parts: Sequence[torch.Tensor] = placed.split([len(array) for array in arrays])
        return parts
