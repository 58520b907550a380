"""The state of one stream: which prompts to start, and which finished group to hand over next."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass

from rollfleet.channel import Channel, Question
from rollfleet.errors import RollfleetError
from rollfleet.results import Group
from rollfleet.staleness import StalenessBudget

# Twice what the engines hold, so that they stay full while the trainer works on what it has taken.
_CAPACITY_FACTOR = 2


@dataclass(frozen=True)
class Hungry:
    """The feed has room for this many more prompts."""

    prompts: int


@dataclass
class VersionWatch:
    """What a client knows of the trainer's version: the last one published, and the publishes under way."""

    published: int = 0
    under_way: int = 0
    _expected: int = 0

    def begin(self) -> None:
        self._expected = self.trainer + 1
        self.under_way += 1

    def end(self, version: int | None) -> None:
        self.under_way -= 1
        self.see(version or 0)

    def see(self, version: int) -> None:
        self.published = max(self.published, version)

    @property
    def trainer(self) -> int:
        return max(self.published, self._expected if self.under_way else 0)


class Feed:
    """Lives on the transport's loop. Its owner pulls prompts on the caller's thread when `advance` asks for them."""

    def __init__(
        self,
        connect: Callable[[], Channel],
        versions: VersionWatch,
        budget: StalenessBudget | None,
        samples_per_group: int,
        max_in_flight: int | None,
    ) -> None:
        self.discarded = 0
        self._connect = connect
        self._channel: Channel | None = None
        self._versions = versions
        self._budget = budget
        self._samples_per_group = samples_per_group
        self._max_in_flight = max_in_flight
        self._deadlines: dict[int, int] = {}
        self._ready: list[tuple[int, int, Question, Group | RollfleetError]] = []
        self._arrivals = 0
        self._again: list[Question] = []

    async def advance(self, offered: list[Question], exhausted: bool, wanted: int) -> Group | Hungry | None:
        """Start `offered`, then wait for the next of `wanted` groups. None means that the stream has ended."""
        channel = self._channel = self._channel or self._connect()
        self._start(channel, offered)
        while True:
            if channel.tick is not None:
                self._catch_up(channel, wanted)
                may_take = bool(self._ready) and (self._budget is None or self._budget.may_take(self._ready[0][0]))
                room = self._room(channel.tick.capacity, held_back=0 if may_take else len(self._ready))
                if self._again and room:
                    self._start(channel, self._again[:room])
                    del self._again[:room]
                    continue
                if room and not exhausted:
                    return Hungry(room)
                if may_take:
                    if group := self._take():
                        return group
                    continue
                if exhausted and not self._deadlines and not self._again:
                    return None
            await channel.changed()

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close()

    def _start(self, channel: Channel, questions: list[Question]) -> None:
        for question in questions:
            self._deadlines[question.index] = self._budget.start(self._versions.published) if self._budget else 0
        channel.ask(questions)

    def _catch_up(self, channel: Channel, wanted: int) -> None:
        while channel.answers:
            answer = channel.answers.popleft()
            self._arrivals += 1
            deadline = self._deadlines[answer.question.index]
            heapq.heappush(self._ready, (deadline, self._arrivals, answer.question, answer.result))
        if self._budget and channel.tick:
            self._versions.see(channel.tick.version)
            self._budget.advance(self._versions.trainer)
            self._budget.expect(wanted)

    def _room(self, capacity: int, held_back: int) -> int:
        """Groups that are `held_back` for a straggler leave the window, or they would keep the engines idle."""
        window = self._max_in_flight or max(1, -(-_CAPACITY_FACTOR * capacity // self._samples_per_group))
        room = max(0, window - len(self._deadlines) + held_back)
        return min(room, self._budget.room(self._versions.published)) if self._budget else room

    def _take(self) -> Group | None:
        deadline, _, question, result = heapq.heappop(self._ready)
        del self._deadlines[question.index]
        budget = self._budget
        if isinstance(result, RollfleetError):
            if budget:
                budget.settle(deadline, taken=False)
            raise result
        if budget:
            # Only a trainer that publishes faster than it said, or than it did before, can make a group this old.
            too_old = budget.version - result.oldest_version > budget.max_staleness
            budget.settle(deadline, taken=not too_old)
            if too_old:
                self.discarded += 1
                self._again.append(question)
                return None
        return result
