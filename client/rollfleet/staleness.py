"""Keeps a stream's groups within `max_staleness` versions of the trainer, without throwing any away.

A group started at version v must be taken by version v + max_staleness: its deadline. The trainer takes a known number
of groups at each version, so each deadline has only so many places. A group starts only if it has a place, and one that
finishes early is held back while the places left are needed by older ones that still run.
"""

from collections import Counter


class StalenessBudget:
    def __init__(self, max_staleness: int, groups_per_version: int | None) -> None:
        self.max_staleness = max_staleness
        self.version = 0
        self._stated = groups_per_version
        self._observed = 0
        self._taken = 0
        self._promised = 0
        self._deadlines: Counter[int] = Counter()

    def advance(self, version: int) -> None:
        """The trainer is now at `version`, which goes back if a publish fails."""
        if version > self.version:
            self._observed = self._taken // (version - self.version)
            self._taken = self._promised = 0
        self.version = version

    def expect(self, groups: int) -> None:
        """The trainer will take at least this many more groups before it publishes."""
        self._promised = max(self._promised, self._taken + groups)

    def room(self, version: int) -> int:
        """How many more groups may start on `version`."""
        return max(0, self._places(version + self.max_staleness) - self._deadlines.total())

    def start(self, version: int) -> int:
        deadline = version + self.max_staleness
        self._deadlines[deadline] += 1
        return deadline

    def may_take(self, deadline: int) -> bool:
        due = 0
        for earlier in sorted(self._deadlines):
            if earlier >= deadline:
                break
            due += self._deadlines[earlier]
            # Waiting cannot save a group whose deadline has passed.
            if earlier >= self.version and due >= self._places(earlier):
                return False
        return True

    def settle(self, deadline: int, taken: bool) -> None:
        self._deadlines -= Counter([deadline])
        self._taken += taken

    def _places(self, deadline: int) -> int:
        if deadline < self.version:
            return 0
        pace = self._stated or self._observed or self._promised
        return max(pace, self._promised) - self._taken + (deadline - self.version) * pace
