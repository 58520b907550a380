"""A group and its samples while the gateway works on them, and an engine as the router sees it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from rollfleet.wire.failure import Failure
from rollfleet.wire.samples import Chat, Tokens
from rollfleet.wire.sampling import Sampling
from rollfleet_runtime.link.messages import Features, Order, Records

_RECORDS = msgspec.msgpack.Decoder(Records)


@dataclass(slots=True, eq=False)
class Group:
    index: int
    prompt_ids: bytes
    sampling: Sampling | None
    on_end: Callable[[Group, Failure | None], None]
    """Called once, unless the group is cancelled."""
    media: Chat | Features | None = None
    session: str | None = None
    on_tokens: Callable[[int, int, Tokens], None] | None = None
    """Given the group's index, a sample's index, and its new tokens, once and in order, up to those of its end."""
    on_done: Callable[[int, int, msgspec.Raw], None] | None = None
    """Given the same indices and a sample's whole `Completion`, without waiting for the rest of the group."""
    samples: list[Sample] = field(default_factory=list)
    completions: dict[int, msgspec.Raw] = field(default_factory=dict)
    movable: bool = True
    home: Lane | None = None
    strikes: int = 0
    """Engines lost under it since it last got further than before."""
    excused: int = 0
    """Losses in its whole life that were not held against it, since it was sampling its way back."""
    evacuated: bool = False
    oldest_version: int = sys.maxsize
    """Of the tokens of its finished samples."""
    ended: bool = False

    @property
    def size(self) -> int:
        return self.sampling.n if self.sampling else 1


@dataclass(slots=True, eq=False)
class Sample:
    group: Group
    index: int
    prefix: Tokens | None = None
    streamed: list[Tokens] | None = None
    """The steps after `prefix` that `on_tokens` has been given."""
    furthest: int = 0
    lane: Lane | None = None
    ticket: int = 0


@dataclass(slots=True, eq=False)
class Lane:
    max_num_seqs: int
    send: Callable[[Order], None]
    version: int = 0
    running: dict[int, Sample] = field(default_factory=dict)
    """By ticket, oldest first."""
    records: list[bytes] = field(default_factory=list)
    suspect: Group | None = None
    rank: tuple[float, int, Lane] | None = None
    """Its entry in the heap of open lanes. None while it takes no samples."""

    @property
    def capacity(self) -> int:
        """A little above what vLLM runs at once, so that a free place is filled within the same step."""
        return self.max_num_seqs + 1 + self.max_num_seqs // 8

    def reported_tokens(self) -> dict[Sample, Tokens]:
        """All that is known of each running sample that has reported progress."""
        parts = {each: [each.prefix or Tokens(), *each.streamed] for each in self.running.values() if each.streamed}
        for records in self.records:
            for ticket, tokens in _RECORDS.decode(records).items():
                if sample := self.running.get(ticket):
                    parts.setdefault(sample, [sample.prefix or Tokens()]).append(tokens)
        return {sample: Tokens.joined(pieces) for sample, pieces in parts.items()}
