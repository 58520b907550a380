"""The engines that take samples now, ordered by load, and the choice among them."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count

from rollfleet_runtime.rollouts.work import Group, Lane

_REMEMBERED_SESSIONS = 100_000


class OpenLanes:
    """Finding the least loaded lane takes constant time: the heap keeps outdated entries until they surface."""

    def __init__(self) -> None:
        self.idle = 0
        self._was_idle: dict[Lane, bool] = {}
        self._heap: list[tuple[float, int, Lane]] = []
        self._order = count()
        self._sessions: OrderedDict[str, Lane] = OrderedDict()

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._was_idle)

    def __len__(self) -> int:
        return len(self._was_idle)

    def add(self, lane: Lane) -> None:
        if lane not in self._was_idle:
            self._was_idle[lane] = False
            self.reweigh(lane)

    def discard(self, lane: Lane) -> None:
        if lane in self._was_idle:
            self.idle -= self._was_idle.pop(lane)
            lane.rank = None

    def reweigh(self, lane: Lane) -> None:
        """Call after a lane's load has changed."""
        if lane not in self._was_idle:
            return
        self.idle += (not lane.running) - self._was_idle[lane]
        self._was_idle[lane] = not lane.running
        lane.rank = (len(lane.running) / lane.capacity, next(self._order), lane)
        heapq.heappush(self._heap, lane.rank)
        if len(self._heap) > 4 * len(self._was_idle) + 64:
            self._heap = sorted(lane.rank for lane in self if lane.rank)

    def lightest(self) -> Lane | None:
        heap = self._heap
        while heap and heap[0][2].rank is not heap[0]:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def choose(self, group: Group) -> Lane | None:
        """The lane that holds the group's cache, unless another is much less loaded. None if all are full."""
        lightest = self.lightest()
        if lightest is None:
            return None
        home = group.home or (self._sessions.get(group.session) if group.session else None)
        if home is not None and home.rank is not None:
            lead = len(home.running) - len(lightest.running)
            if lead <= max(group.size, home.capacity // 4) and len(home.running) < home.capacity:
                return home
        return lightest if len(lightest.running) < lightest.capacity else None

    def remember(self, group: Group, lane: Lane) -> None:
        group.home = lane
        if group.session:
            self._sessions[group.session] = lane
            self._sessions.move_to_end(group.session)
            if len(self._sessions) > _REMEMBERED_SESSIONS:
                self._sessions.popitem(last=False)
