"""Which versions exist, how to get from one to another, and what may be deleted. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from rollfleet.errors import WeightsError
from rollfleet_runtime.weights.records import Entry

LONGEST_CHAIN = 32


class History:
    def __init__(self, keep: int = 64, versions: Iterable[Entry] = (), snapshots: Iterable[Entry] = ()) -> None:
        self.keep = keep
        self.versions = {entry.version: entry for entry in versions}
        self.snapshots = {entry.version: entry for entry in snapshots}
        self.latest = max(self.versions, default=0)
        self.unsure: Entry | None = None
        """An entry that the store may or may not have."""
        self._readers: Counter[str] = Counter()

    def next_entry(self, upload: str, size: int, whole: bool = False, adapter_upload: str | None = None) -> Entry:
        last = self.versions.get(self.latest)
        parent = last.parent if last and not last.size else self.latest
        return Entry(
            version=self.latest + 1, upload=upload, parent=parent, size=size, whole=whole, adapter_upload=adapter_upload
        )

    def add(self, entry: Entry) -> None:
        self.versions[entry.version] = entry
        self.latest = entry.version

    def made_from(self, upload: str) -> Entry | None:
        return next((entry for entry in reversed(self.versions.values()) if entry.upload == upload), None)

    @property
    def oldest(self) -> int:
        """Every version from this one on can be rebuilt. So can version 0, from the model itself."""
        candidates = range(max(self.latest - self.keep + 1, 0), self.latest)
        return next((version for version in candidates if self._routes(0, version)), self.latest)

    def require(self, version: int) -> None:
        if version > self.latest:
            raise WeightsError(f"version {version} does not exist: the latest is {self.latest}")
        if version and not (version > self.latest - self.keep and self._routes(0, version)):
            raise WeightsError(f"version {version} is no longer kept: the oldest is {self.oldest}")

    def route(self, have: int, want: int) -> list[Entry]:
        """The cheapest steps from one version to a later one."""
        if not (routes := self._routes(have, want)):
            raise WeightsError(f"the store lacks a version that is needed to get from version {have} to {want}")
        # A step has a fixed cost too: a chain of the longest length is taken to cost as much as a snapshot.
        step_cost = max((step.size for step in chain(*routes)), default=0) // LONGEST_CHAIN
        return min(routes, key=lambda steps: sum(step.size + step_cost for step in steps))

    def needs_snapshot(self, model_bytes: int) -> bool:
        deltas = [step for route in self._routes(0, self.latest)[:1] for step in route if step.size and not step.whole]
        return len(deltas) >= LONGEST_CHAIN or sum(step.size for step in deltas) >= model_bytes

    def expired(self) -> tuple[list[Entry], list[Entry]]:
        """The versions and snapshots that no kept version needs."""
        oldest = self.oldest
        needed = set(chain(*self._routes(0, oldest)[:1]))
        versions, snapshots = (
            [entry for entry in entries.values() if entry.version < oldest and entry not in needed]
            for entries in (self.versions, self.snapshots)
        )
        return versions, snapshots

    def uploads_in_use(self) -> set[str]:
        entries = chain(self.versions.values(), self.snapshots.values(), [self.unsure] if self.unsure else [])
        return {upload for entry in entries for upload in entry.uploads} | set(+self._readers)

    @contextmanager
    def holding(self, steps: Iterable[Entry] = (), upload: str | None = None) -> Iterator[None]:
        """Keeps files from being deleted, however slowly they are read or written."""
        uploads = Counter({name for step in steps for name in step.uploads} | ({upload} if upload else set()))
        self._readers += uploads
        try:
            yield
        finally:
            self._readers -= uploads

    def _routes(self, have: int, want: int) -> list[list[Entry]]:
        """Through the latest snapshot first, then through versions alone."""
        routes = []
        start = max((version for version in self.snapshots if have < version <= want), default=None)
        if start is not None and (rest := self._deltas(start, want)) is not None:
            routes.append(rest if rest and rest[0].whole else [self.snapshots[start], *rest])
        if (deltas := self._deltas(have, want)) is not None:
            routes.append(deltas)
        return routes

    def _deltas(self, have: int, want: int) -> list[Entry] | None:
        steps = []
        while want > have:
            if (entry := self.versions.get(want)) is None:
                return None
            steps.append(entry)
            want = have if entry.whole else entry.parent
        return steps[::-1]
