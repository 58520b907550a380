"""The ranks that publish together, and a channel of their own to talk over.

The channel is a Gloo group that torch.distributed does not know of. So any thread can use it while the trainer runs
its own collectives, it works whatever state the GPU is in, and a rank that dies is noticed at once.
"""

import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from rollfleet.errors import UnavailableError
from rollfleet.weights.sources.base import Alone, Team
from rollfleet.weights.sources.held import instance_of, is_sharded
from rollfleet.weights.sources.tree import DDP, FSDP1, FSDP2

c10d: Any = dist.distributed_c10d  # Its stubs leave out stores and back ends.

# Shorter than NCCL's own ten minutes, so that a rank which publishes alone is told why before the job is ended.
MEETING_TIMEOUT = timedelta(minutes=5)
# Long enough for the slowest rank to upload its share of a whole model.
GATHER_TIMEOUT = timedelta(minutes=30)
# Counts broken groups, so that the next one does not find their addresses in the store.
MEETINGS = "meetings"

_teams: WeakKeyDictionary[Any, dict[tuple[str, tuple[int, ...]], GlooTeam]] = WeakKeyDictionary()


class GlooTeam:
    """Values are pickled, as torch.distributed does it: they pass only between the ranks of one trainer."""

    def __init__(self, ranks: tuple[int, ...], purpose: str) -> None:
        self.rank, self.size = ranks.index(dist.get_rank()), len(ranks)
        # A connection of its own, since waiting on the trainer's would block its other threads.
        self._store = c10d.PrefixStore(f"rollfleet/{purpose}/{ranks}", c10d._get_default_store().clone())
        self._group: Any = None
        self._meeting = 0

    def gather[T](self, value: T) -> list[T]:
        try:
            data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
            longest = max(int(length) for length in self._all_gather(torch.tensor([len(data)], device="cpu")))
            padded = torch.nn.functional.pad(data, (0, longest - len(data)))
            return [pickle.loads(received.numpy().tobytes()) for received in self._all_gather(padded)]
        except RuntimeError as error:
            self._group = None
            with suppress(RuntimeError):  # The rank that died may have held the store.
                self._store.compare_set(MEETINGS, str(self._meeting), str(self._meeting + 1))
            raise UnavailableError(
                f"one of the trainer's {self.size} ranks died or did not call publish. Every rank must call it; to "
                f"publish a DDP model from one rank, pass `model.module`. Cause: {error}"
            ) from error

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self._group is None:
            self._meeting = self._store.add(MEETINGS, 0)
            store = c10d.PrefixStore(str(self._meeting), self._store)
            self._group = c10d.ProcessGroupGloo(store, self.rank, self.size, MEETING_TIMEOUT)
        received = [torch.empty_like(tensor) for _ in range(self.size)]
        options = c10d.AllgatherOptions()
        options.timeout = GATHER_TIMEOUT
        self._group.allgather([received], [tensor], options).wait()
        return received


def team_of(obj: object, purpose: str = "publish") -> Team:
    """The ranks over which a module, or a mapping of named tensors, is replicated or sharded."""
    if not dist.is_available() or not dist.is_initialized():
        return Alone()
    ranks = tuple(sorted(max(_groups(obj), key=len, default=())))
    if len(ranks) < 2:
        return Alone()
    teams = _teams.setdefault(dist.group.WORLD, {})
    if (purpose, ranks) not in teams:
        teams[purpose, ranks] = GlooTeam(ranks, purpose)
    return teams[purpose, ranks]


def _groups(obj: Any) -> Iterable[list[int]]:
    tensors = list(obj.values()) if isinstance(obj, Mapping) else []
    modules: Iterable[Any] = obj.modules() if isinstance(obj, torch.nn.Module) else ()
    for module in modules:
        if instance_of(module, *FSDP2):
            module.reshard()
        if instance_of(module, *FSDP1) and "HYBRID" in module.sharding_strategy.name:
            yield list(range(dist.get_world_size()))
        elif instance_of(module, *DDP) or instance_of(module, *FSDP1):
            yield dist.get_process_group_ranks(module.process_group)
        tensors += module._parameters.values()
    for mesh in {tensor.device_mesh for tensor in tensors if is_sharded(tensor)}:
        yield mesh.mesh.flatten().tolist()
