"""What the publisher sees of a trainer: its tensors, its adapter, and the ranks that publish together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Team(Protocol):
    """The trainer ranks that publish one version together."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather[T](self, value: T) -> list[T]:
        """Every rank's small, picklable value, by rank. Any thread may call it, but ranks must call in one order."""


class Alone:
    """The team of a trainer that is one process."""

    rank = 0
    size = 1

    def gather[T](self, value: T) -> list[T]:
        return [value]


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter as PEFT saves it. Only rank 0 has the tensors."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Source:
    """One rank's view of the weights to publish.

    `tensors()` yields this rank's share, whole and under checkpoint names. A tensor may be the trainer's own memory,
    and is valid only until the next is asked for. Every rank must start it, once. One that fails, or closes it early,
    makes it raise on the others. It is empty beside an `adapter`.
    """

    tensors: Callable[[], Iterator[tuple[str, Tensor]]] = lambda: iter(())
    adapter: Adapter | None = None
    team: Team = field(default_factory=Alone)
