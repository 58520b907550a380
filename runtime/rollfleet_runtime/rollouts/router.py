"""One pool's samples, from submission to their group's end.

Invariant: an unfinished sample is in exactly one place, a queue or one lane's `running`. Samples wait here rather than
in an engine, so whichever engine has room first gets them.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import count

from rollfleet.errors import SampleError
from rollfleet.wire.failure import Failure
from rollfleet.wire.samples import Tokens
from rollfleet_runtime.link.messages import Abort, Done, Failed, HandedBack, Leg, Progress, Recall, Report, Run, Stepped
from rollfleet_runtime.rollouts.balance import plan_moves
from rollfleet_runtime.rollouts.lanes import OpenLanes
from rollfleet_runtime.rollouts.suspects import FATAL_STRIKES, SUSPECT_STRIKES, blame, is_free_for, note_progress
from rollfleet_runtime.rollouts.work import Group, Lane, Sample


class Router:
    def __init__(
        self, tokens_per_chunk: int = 0, one_version: bool = False, may_sample: Callable[[], bool] = lambda: True
    ) -> None:
        """With `one_version`, a sample that has begun never moves, since its next engine may hold other weights."""
        self.lanes = OpenLanes()
        self.waiting = 0
        self.holds: set[str] = set()
        self._tokens_per_chunk = tokens_per_chunk
        self._one_version = one_version
        self._may_sample = may_sample
        # Each entry holds samples of one group.
        self._queue: deque[list[Sample]] = deque()
        self._suspects: list[list[Sample]] = []
        self._cancelled = 0
        self._tickets = count(1)
        self._newest_token = 0

    def submit(self, groups: Iterable[Group]) -> None:
        for group in groups:
            group.movable = not self._one_version and group.sampling is not None and group.sampling.can_continue
            group.samples = [Sample(group, index) for index in range(group.size)]
            self._queue.append(group.samples.copy())
            self.waiting += group.size
        self.dispatch()

    def cancel(self, groups: Iterable[Group]) -> None:
        for group in groups:
            self._withdraw(group)
        if self._cancelled > self.waiting:
            self._queue = deque(samples for samples in self._queue if not samples[0].group.ended)
            self._cancelled = 0
        self.dispatch()

    def hold(self, reason: str) -> None:
        """Send nothing to any engine until `reason` is released."""
        self.holds.add(reason)

    def release(self, reason: str) -> None:
        self.holds.discard(reason)
        self.dispatch()

    def open(self, lane: Lane, version: int) -> None:
        lane.version = version
        if version >= self._newest_token:
            self.lanes.add(lane)
            self.dispatch()

    def close(self, lane: Lane) -> None:
        self.lanes.discard(lane)

    def drain(self, lane: Lane) -> None:
        self.close(lane)
        lane.send(Recall(list(lane.running)))

    def evacuate(self, lane: Lane) -> None:
        """The engine has stalled. Its groups leave, but each only once, since one of them may be the cause."""
        self.close(lane)
        if self.lanes and (leaving := [sample for sample in lane.running.values() if not sample.group.evacuated]):
            for sample in leaving:
                sample.group.evacuated = True
            lane.send(Recall([sample.ticket for sample in leaving]))

    def lose(self, lane: Lane, crash: str | None) -> None:
        """The engine is gone: its samples go on from their last record. `crash` is None if it was stopped."""
        self.close(lane)
        reported = lane.reported_tokens()
        note_progress(reported)
        if crash is not None and (culprit := blame(lane, reported)):
            cause = f"it was running on {FATAL_STRIKES + culprit.excused} engines when they failed. The last: {crash}"
            self._end(culprit, Failure.of(SampleError(cause)))
        for group in {sample.group for sample in reported if sample.streamed and not sample.group.movable}:
            if not group.ended:
                cause = "its engine was lost after part of it was streamed, and its sampler's state cannot move."
                self._end(group, Failure.of(SampleError(cause)))
        self._requeue([(sample, reported.get(sample)) for sample in lane.running.values()])
        lane.running.clear()
        lane.records.clear()
        lane.suspect = None
        self.dispatch()

    def receive(self, lane: Lane, reports: Iterable[Report]) -> None:
        returned: list[tuple[Sample, Tokens | None]] = []
        for report in reports:
            if isinstance(report, Done):
                if sample := lane.running.pop(report.ticket, None):
                    group = sample.group
                    sample.prefix = sample.streamed = None
                    group.strikes = 0
                    if report.first_version < group.oldest_version:
                        group.oldest_version = report.first_version
                    group.completions[sample.index] = report.completion
                    if group.on_done:
                        group.on_done(group.index, sample.index, report.completion)
                    if len(group.completions) == len(group.samples):
                        group.ended, group.samples = True, []
                        group.on_end(group, None)
            elif isinstance(report, Stepped):
                if (sample := lane.running.get(report.ticket)) and sample.group.on_tokens:
                    sample.streamed = sample.streamed or []
                    sample.streamed.append(report.tokens)
                    sample.group.on_tokens(sample.group.index, sample.index, report.tokens)
            elif isinstance(report, HandedBack):
                if sample := lane.running.pop(report.ticket, None):
                    note_progress({sample: report.tokens})
                    returned.append((sample, report.tokens))
            elif isinstance(report, Failed):
                if sample := lane.running.get(report.ticket):
                    self._end(sample.group, report.failure)
            elif isinstance(report, Progress):
                self._record(lane, report)
        self._requeue(returned)
        self.lanes.reweigh(lane)
        self.dispatch()

    def rebalance(self) -> None:
        """Move work to engines that have run out of it."""
        if self.waiting or self.holds:
            return
        for source, target, samples in plan_moves(self.lanes):
            for sample in samples:
                sample.group.home = target
            source.send(Recall([sample.ticket for sample in samples]))

    def dispatch(self) -> None:
        if self.holds or not self._may_sample():
            return
        queue = self._queue
        while queue:
            samples = queue[0]
            group = samples[0].group
            if group.ended:
                queue.popleft()
            elif group.strikes >= SUSPECT_STRIKES:
                self._suspects.append(queue.popleft())
            elif lane := self.lanes.choose(group):
                share = self._share(samples, lane)
                self._assign(samples[:share], lane)
                del samples[:share]
                if samples:
                    group.home = None
                else:
                    queue.popleft()
            else:
                break
        if self._suspects:
            self._suspects = [samples for samples in self._suspects if not self._isolate(samples)]

    def _share(self, samples: list[Sample], lane: Lane) -> int:
        """A group stays whole, to share its prompt's cache, unless that would leave engines idle."""
        if self.lanes.idle > len(self._queue) and not lane.running:
            return min(lane.capacity, -(-self.waiting // self.lanes.idle))
        return lane.capacity

    def _isolate(self, samples: list[Sample]) -> bool:
        group = samples[0].group
        if group.ended:
            return True
        lane = min((lane for lane in self.lanes if is_free_for(lane, group)), key=_load, default=None)
        if lane is None:
            return False
        lane.suspect = group
        self._assign(samples, lane)
        return True

    def _assign(self, samples: list[Sample], lane: Lane) -> None:
        group = samples[0].group
        legs = []
        for sample in samples:
            sample.lane, sample.ticket = lane, next(self._tickets)
            lane.running[sample.ticket] = sample
            legs.append(Leg(sample.ticket, sample.index, sample.prefix))
        chunk = self._tokens_per_chunk if group.movable else 0
        lane.send(Run(group.prompt_ids, group.media, group.sampling, group.movable, chunk, legs, bool(group.on_tokens)))
        self.waiting -= len(samples)
        self.lanes.remember(group, lane)
        self.lanes.reweigh(lane)

    def _record(self, lane: Lane, progress: Progress) -> None:
        if progress.whole:
            lane.records.clear()
        if progress.records:
            lane.records.append(progress.records)
        if lane.suspect is not None:
            note_progress(lane.reported_tokens())
            if lane.suspect.ended or lane.suspect.strikes < SUSPECT_STRIKES:
                lane.suspect = None

    def _requeue(self, returned: list[tuple[Sample, Tokens | None]]) -> None:
        """Samples that have begun go ahead of those that have not."""
        by_group: dict[Group, list[Sample]] = defaultdict(list)
        for sample, tokens in returned:
            if sample.group.ended:
                continue
            if tokens and sample.group.movable:
                sample.prefix = tokens
                self._keep_versions_rising(int.from_bytes(tokens.versions[-4:], "little"))
            sample.lane = sample.streamed = None
            self.waiting += 1
            by_group[sample.group].append(sample)
        self._queue.extendleft(reversed(by_group.values()))

    def _keep_versions_rising(self, version: int) -> None:
        if version > self._newest_token:
            self._newest_token = version
            for lane in [lane for lane in self.lanes if lane.version < version]:
                self.close(lane)

    def _end(self, group: Group, failure: Failure) -> None:
        self._withdraw(group)
        group.on_end(group, failure)

    def _withdraw(self, group: Group) -> None:
        tickets: dict[Lane, list[int]] = defaultdict(list)
        for sample in group.samples:
            if sample.lane is None:
                self.waiting -= 1
                self._cancelled += 1
            elif sample.lane.running.pop(sample.ticket, None):
                tickets[sample.lane].append(sample.ticket)
        for lane, aborted in tickets.items():
            lane.send(Abort(aborted))
            self.lanes.reweigh(lane)
        group.ended, group.samples = True, []


def _load(lane: Lane) -> int:
    return len(lane.running)
