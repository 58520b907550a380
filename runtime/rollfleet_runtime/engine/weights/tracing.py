"""Learns where a model puts each checkpoint tensor, by running its own `load_weights` on tensors with no data.

Patching is right only if loading is nothing but copies, and nothing is computed from the loaded values afterwards.
Anything else that is seen becomes a *doubt*, and the engine then reloads. The model is left as it was.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollfleet.wire.weights import TensorSpec

aten = torch.ops.aten


@dataclass(frozen=True)
class Copy:
    source: torch.Tensor
    """A view, with no data, of the checkpoint's tensor."""
    destination: torch.Tensor


@dataclass
class Trace:
    used: set[str] = field(default_factory=set)
    copies: dict[str, list[Copy]] = field(default_factory=lambda: defaultdict(list))
    """Empty once there is a doubt, so that memory which vLLM replaces can be freed."""
    held_as: dict[str, torch.dtype] = field(default_factory=dict)
    doubt: str | None = None

    def record(self, name: str, copy: Copy) -> None:
        self.held_as[name] = copy.destination.dtype
        if not self.doubt:
            self.copies[name].append(copy)

    def suspect(self, doubt: str) -> None:
        self.doubt = self.doubt or doubt
        self.copies.clear()

    def loaded_storages(self) -> dict[int, str]:
        return {storage_of(copy.destination): name for name, copies in self.copies.items() for copy in copies}


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def held_tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def trace_loading(model: Any, checkpoint: Sequence[TensorSpec]) -> Trace:
    trace = Trace()
    empty = {spec.name: torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta") for spec in checkpoint}
    recorder = _Recorder(trace, {storage_of(tensor): name for name, tensor in empty.items()}, model)
    try:
        with _attributes_restored(model, trace), torch.no_grad(), recorder:
            model.load_weights(iter(empty.items()))
    except Exception as error:
        trace.suspect(f"its loader needs the tensors' values ({type(error).__name__})")
        trace.used = set(empty)
    copies = [copy for copies in trace.copies.values() for copy in copies]
    if any(_may_overlap(filled, copy.destination) for filled in recorder.filled for copy in copies):
        trace.suspect("its loader overwrites what it has loaded")
    return trace


@contextmanager
def watching_reads(trace: Trace) -> Iterator[None]:
    """Raises a doubt if anything but a view is made of a loaded tensor."""
    loaded = trace.loaded_storages()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not op.is_view and not (op is aten.copy_.default and args[0].is_set_to(args[1])):
                for name in _named(loaded, (args, kwargs)):
                    trace.suspect(f"{name} is repacked, or other weights are derived from it ({op})")
            return op(*args, **kwargs or {})

    with Watcher():  # type: ignore[no-untyped-call]
        yield


def watch_new_tensors(model: torch.nn.Module, trace: Trace) -> Callable[[], None]:
    """Gives a later check, for what no dispatch shows: custom kernels, and copies made by a first forward pass."""
    loaded = trace.loaded_storages()
    owners = [m for m in model.modules() if any(storage_of(p) in loaded for p in m.parameters(recurse=False))]

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for owner in owners:
            for name, value in (vars(owner) | owner._parameters | owner._buffers).items():
                if isinstance(value, torch.Tensor) and value.numel():
                    yield f"{type(owner).__name__}.{name}", value

    before = [StorageWeakRef(tensor.untyped_storage()) for _, tensor in tensors()]

    def check() -> None:
        known = {storage.cdata for storage in before}
        for name, tensor in tensors():
            if tensor.is_mkldnn or storage_of(tensor) not in known:
                trace.suspect(f"{name} was made after loading")
        live = {storage_of(tensor) for tensor in held_tensors(model) if not tensor.is_mkldnn}
        for storage in loaded.keys() - live:
            trace.suspect(f"{loaded[storage]} was moved after loading")

    return check


class _Recorder(TorchDispatchMode):
    """Records copies into the model, and lets no write reach it."""

    def __init__(self, trace: Trace, sources: Mapping[int, str], model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.filled: list[torch.Tensor] = []
        self._trace = trace
        self._sources = sources
        self._held = {storage_of(tensor): "a weight" for tensor in held_tensors(model)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = _named(self._sources, (args, kwargs))
        if op is aten.view.dtype and args[0].dtype != args[1] and (names or _named(self._held, args)):
            self._trace.suspect(f"its loader reinterprets {args[0].dtype} as {args[1]}")
        if op.is_view:
            return op(*args, **kwargs)
        if op is aten._to_copy.default and names and kwargs.get("dtype") in (None, args[0].dtype):
            return args[0].view(args[0].shape)
        self._trace.used.update(names)
        into_model = op._schema.is_mutable and _named(self._held, (args[:1], kwargs.get("out")))
        if op is aten.copy_.default and into_model and names:
            self._trace.record(names[0], Copy(args[1], args[0].detach()))
        elif op.overloadpacket in (aten.fill_, aten.zero_) and into_model and not names:
            self.filled.append(args[0])
        elif touched := names or _named(self._held, (args, kwargs)):
            self._trace.suspect(f"{touched[0]} is not simply copied ({op})")
        if op._schema.is_mutable and (into_model or names or _named(self._held, (args, kwargs))):
            return kwargs.get("out", args[0])
        return op(*args, **kwargs)


def _named(names: Mapping[int, str], arguments: Any) -> list[str]:
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and not leaf.is_mkldnn]
    return [names[storage] for storage in map(storage_of, tensors) if storage in names]


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    return bool(a.numel() and b.numel() and a.data_ptr() < end(b) and b.data_ptr() < end(a))


@contextmanager
def _attributes_restored(model: torch.nn.Module, trace: Trace) -> Iterator[None]:
    """A loader may keep the tensor that it is given, rather than copy it."""
    tables: list[dict[str, Any]] = [t for m in model.modules() for t in (vars(m), m._parameters, m._buffers)]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            for name in table.keys() | before.keys():
                now, was = table.get(name), before.get(name)
                if now is not was and (isinstance(now, torch.Tensor) or isinstance(was, torch.Tensor)):
                    trace.suspect(f"its loader replaces {name}")
            table.clear()
            table.update(before)
