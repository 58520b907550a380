"""One update on its way from a broadcast, which pushes tensors, to the publisher, which pulls them."""

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from rollfleet.errors import WeightsError
from rollfleet.transport import DEFAULT_TIMEOUT_S

Batch = list[tuple[str, Tensor]]


class Incoming:
    """Nothing is published before `finish`, and then only if the batches made up the whole model."""

    def __init__(self, publish: Callable[[Iterator[tuple[str, Tensor]]], int]) -> None:
        self._batches: queue.SimpleQueue[tuple[Batch, Future[None]] | WeightsError | None] = queue.SimpleQueue()
        thread = ThreadPoolExecutor(1, "publish")
        self._version = thread.submit(publish, self._tensors())
        thread.shutdown(wait=False)

    def add(self, batch: Batch) -> None:
        """Returns once the batch's memory may be used again.

        After a refusal it drops what it is given, since a trainer whose broadcast is not received would hang.
        """
        if not self._version.done():
            _settle(batch)
            read: Future[None] = Future()
            self._batches.put((batch, read))
            either: list[Future[Any]] = [read, self._version]
            wait(either, return_when=FIRST_COMPLETED)

    def finish(self) -> int:
        self._batches.put(None)
        return self._version.result()

    def abandon(self) -> None:
        self._batches.put(WeightsError("the update was abandoned"))
        wait([self._version])

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        try:
            while (item := self._batches.get(timeout=DEFAULT_TIMEOUT_S)) is not None:
                if isinstance(item, WeightsError):
                    raise item
                batch, read = item
                yield from batch
                _settle(batch)
                read.set_result(None)
        except queue.Empty:
            raise WeightsError(f"the trainer sent nothing for {DEFAULT_TIMEOUT_S:g} s") from None


def _settle(batch: Batch) -> None:
    """The two sides work on different CUDA streams."""
    for device in {tensor.device for _, tensor in batch if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
