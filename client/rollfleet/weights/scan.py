"""One pass over a trainer's tensors: cast them, digest them, and compare them with the snapshot.

This is all that blocks a trainer. It works a window at a time, so that a model of many small tensors costs as few
kernel launches as one of a few large ones. The trainer's tensors are only read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from rollfleet.errors import WeightsError
from rollfleet.weights.kernels import digest_of, kernels_for
from rollfleet.weights.pieces import Part, Piece, sparse_pieces, whole_pieces
from rollfleet.weights.regions import WORD_TYPES, Region, as_words
from rollfleet.weights.snapshot import Layout, Placement, Snapshot, keeper
from rollfleet.wire.weights import DIGEST_MODULUS, Served, Span, TensorSpec

# On the host, small enough that each window takes the memory that the last one freed.
WINDOW_BYTES = {"cuda": 1 << 29, "cpu": 1 << 24}
# Above this share, a staged change (index and step) takes more memory than the words themselves.
_MOST_CHANGED = 1 / 3
_CASTABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NOT_FINITE = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F800000, "float8_e4m3fn": 0x7F, "float8_e5m2": 0x7C}


@dataclass
class _Window:
    words: torch.Tensor
    spans: list[Span] = field(default_factory=list)
    filled: int = 0


class Scan:
    """Takes the old snapshot apart as it builds the new one, so that only one is held."""

    def __init__(
        self, served: Served, last: Snapshot, placement: Placement, ranks: int, send: Callable[[Piece], object]
    ) -> None:
        self.snapshot = Snapshot(served.tensors)
        self.tied_digests: dict[str, int] = {}
        self._served = served
        self._last = last if last.tensors == served.tensors else Snapshot()
        self._placement = placement
        self._share = served.nbytes // ranks
        self._send = send
        self._places = {spec.name: place for place, spec in enumerate(served.tensors)}
        self._unused = set(served.unused)
        self._seen: set[str] = set()
        self._open: dict[tuple[torch.device, int], _Window] = {}
        self._keepers: dict[torch.device, Callable[[torch.Tensor], torch.Tensor]] = {}
        self._sums: list[tuple[Layout, torch.Tensor]] = []
        self._compared: set[Layout] = set()
        self._spare: torch.Tensor | None = None

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if name in self._seen:
            raise WeightsError(f"{name} was given twice")
        self._seen.add(name)
        place = self._places.get(self._served.tied.get(name, name))
        if place is None:
            if name in self._unused:
                return
            raise WeightsError(f"{name} is not a tensor of the served model; GET /v1/weights lists them")
        spec = self._served.tensors[place]
        dtype = _checked_dtype(name, tensor, spec)
        device = tensor.device if tensor.is_cuda else torch.device("cpu")
        if name in self._served.tied:
            self.tied_digests[name] = digest_of(tensor.to(device, dtype))
        elif dtype.itemsize > spec.word_bytes:
            self._copy(place, as_words(tensor.to(dtype).reshape(-1)), WORD_TYPES[spec.word_bytes], device)
        else:
            self._copy(place, tensor.reshape(-1), dtype, device)

    def finish(self) -> None:
        """After this the trainer may change its tensors."""
        for key in list(self._open):
            self._close(key)
        self._last.windows.clear()
        self._spare = None
        for device in self._keepers:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        digests = self.snapshot.digests
        not_finite = set()
        for spans, sums in self._sums:
            for span, (digest, masked) in zip(spans, sums.tolist(), strict=True):
                digests[span.tensor] = (digests.get(span.tensor, 0) + digest) % DIGEST_MODULUS
                if masked:
                    not_finite.add(span.tensor)
        # A few checkpoints keep infinite limits in buffers, which must be able to stay as they are.
        for place in sorted(not_finite):
            if self._differs(place):
                spec = self._served.tensors[place]
                raise WeightsError(f"{spec.name} holds NaN or infinity as {spec.dtype}")

    def uncompared(self) -> Iterator[Piece]:
        """Whole pieces of the tensors that differ from the fleet's, where no changes were sent."""
        for spans, words in self.snapshot.windows.items():
            if spans not in self._compared:
                yield from whole_pieces(part for part in _parts(spans, words) if self._differs(part[0].tensor))

    def everything(self) -> Iterator[Piece]:
        for spans, words in self.snapshot.windows.items():
            yield from whole_pieces(_parts(spans, words))

    def _differs(self, place: int) -> bool:
        return self._served.digests is None or self._served.digests[place] != self.snapshot.digests[place]

    def _copy(self, place: int, values: torch.Tensor, dtype: torch.dtype, device: torch.device) -> None:
        key = (device, dtype.itemsize)
        if device not in self._keepers:
            self._keepers[device] = keeper(self._placement, device, self._share, self._last)
        if not len(values):
            self.snapshot.digests[place] = 0
        start = 0
        while start < len(values):
            if key not in self._open:
                size = -(-min(WINDOW_BYTES[device.type], self._share + 1) // dtype.itemsize)
                self._open[key] = _Window(self._buffer(size, WORD_TYPES[dtype.itemsize], device))
            window = self._open[key]
            count = min(len(values) - start, len(window.words) - window.filled)
            window.words[window.filled : window.filled + count].view(dtype).copy_(values[start : start + count])
            window.spans.append(Span(place, start, count))
            window.filled += count
            start += count
            if window.filled == len(window.words):
                self._close(key)

    def _buffer(self, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        spare, self._spare = self._spare, None
        if spare is not None and (len(spare), spare.dtype, spare.device) == (size, dtype, device):
            return spare
        return torch.empty(size, dtype=dtype, device=device)

    def _close(self, key: tuple[torch.device, int]) -> None:
        window = self._open.pop(key)
        spans, words = tuple(window.spans), window.words[: window.filled]
        if 2 * len(words) < len(window.words):
            words = words.clone()
        regions = [Region.flat(span.tensor, span.start, part) for span, part in _parts(spans, words)]
        masks = [_NOT_FINITE.get(self._served.tensors[span.tensor].dtype, 0) for span in spans]
        self._sums.append((spans, kernels_for(words.device).digester(regions, masks)()))
        self.snapshot.windows[spans] = self._keepers[words.device](words)
        old = self._last.windows.pop(spans, None)
        if old is None:
            # The tensors come in a new order, so no later window will match either.
            self._last.windows.clear()
        elif (digests := self._served.digests) and all(
            self._last.digests[s.tensor] == digests[s.tensor] for s in spans
        ):
            self._compare(spans, words, old.to(words.device, non_blocking=True))
        # Once freed, malloc would carve small objects from it, and the heap could grow by a second snapshot.
        if not words.is_cuda and self._placement != "disk":
            self._spare = old

    def _compare(self, spans: Layout, new: torch.Tensor, old: torch.Tensor) -> None:
        changes = kernels_for(new.device).changes(new, old, int(len(new) * _MOST_CHANGED))
        if changes is not None:
            self._compared.add(spans)
            for piece in sparse_pieces(spans, *changes):
                self._send(piece)


def _parts(spans: Layout, words: torch.Tensor) -> Iterator[Part]:
    return zip(spans, words.split([span.count for span in spans]), strict=True)


def _checked_dtype(name: str, tensor: torch.Tensor, spec: TensorSpec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, spec.dtype)
    if tuple(tensor.shape) != spec.shape:
        raise WeightsError(f"{name} has the shape {list(tensor.shape)}, but the fleet serves {list(spec.shape)}")
    if tensor.dtype != dtype and not {tensor.dtype, dtype} <= _CASTABLE:
        raise WeightsError(f"{name} is {tensor.dtype}, which cannot be cast to the served {spec.dtype} without a scale")
    if tensor.is_meta:
        raise WeightsError(f"{name} is on the meta device, so it has no values")
    return dtype
