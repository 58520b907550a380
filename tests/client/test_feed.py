"""A stream's admission rule on long-tailed lengths, against an engine whose steps take no time."""

import heapq
import math
import random
from collections import deque
from types import SimpleNamespace

from rollfleet.channel import Answer, Question
from rollfleet.feed import Feed, Hungry, VersionWatch
from rollfleet.results import Group, Sample
from rollfleet.staleness import StalenessBudget

BATCH, STALENESS = 64, 4


class SteppedRun:
    """A trainer, and a channel to an engine with `slots` places. A question's metadata is its length."""

    def __init__(self, slots, batches):
        rng = random.Random(0)
        lengths = (min(8192, math.ceil(rng.lognormvariate(math.log(400), 1))) for _ in range(batches * BATCH))
        self.unread = deque(Question(index, index, b"", b"", length, 1) for index, length in enumerate(lengths))
        self.answers, self.waiting, self.running = deque(), deque(), []
        self.tick = SimpleNamespace(capacity=slots, version=0)
        self.versions, self.budget = VersionWatch(), StalenessBudget(STALENESS, None)
        self.steps = self.needless_idling = self.most_asked = 0

    def ask(self, questions):
        self.waiting.extend(questions)
        self.most_asked = max(self.most_asked, len(self.waiting) + len(self.running))

    async def changed(self):
        version = self.versions.published
        while self.waiting and len(self.running) < self.tick.capacity:
            question = self.waiting.popleft()
            heapq.heappush(self.running, (self.steps + question.metadata, question.index, question, version))
        if len(self.running) < self.tick.capacity and self.unread and self.budget.room(version):
            self.needless_idling += 1
        self.steps, index, question, first = heapq.heappop(self.running)
        self.answers.append(Answer(question, Group(index, [], [Sample([1], [0.0], [first], "stop")])))

    async def train(self, max_in_flight=None):
        feed = Feed(lambda: self, self.versions, self.budget, 1, max_in_flight)
        offered, taken, total = [], 0, len(self.unread)
        while step := await feed.advance(offered, not self.unread, BATCH - taken % BATCH):
            wanted = min(step.prompts, len(self.unread)) if isinstance(step, Hungry) else 0
            offered = [self.unread.popleft() for _ in range(wanted)]
            if isinstance(step, Group):
                assert self.versions.published - step.oldest_version <= STALENESS
                taken += 1
                self.versions.see(taken // BATCH)
        assert (taken, feed.discarded) == (total, 0)


async def test_groups_that_wait_for_a_straggler_do_not_keep_engines_idle():
    run = SteppedRun(slots=48, batches=40)
    await run.train()
    assert (run.needless_idling, run.most_asked) == (0, 96)


async def test_no_more_groups_run_than_the_trainer_allows():
    run = SteppedRun(slots=48, batches=10)
    await run.train(max_in_flight=20)
    assert run.most_asked == 20
