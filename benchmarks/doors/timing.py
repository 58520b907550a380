"""The sizes that every door is timed at, and the rows that the times are printed in."""

import gc
import random
import time
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from benchmarks.modelless_fleet import LIMITS

_ENOUGH_S = 2.0
_MOST_RUNS = 200


@dataclass
class Size:
    name: str
    groups: int
    n: int
    prompt_tokens: int
    max_tokens: int

    @cached_property
    def prompts(self):
        draws = random.Random(0)
        return [draws.choices(range(3, LIMITS.vocabulary), k=self.prompt_tokens) for _ in range(self.groups)]

    @property
    def sampling(self):
        return {"n": self.n, "max_tokens": self.max_tokens}

    @property
    def tokens(self):
        return self.groups * self.n * self.max_tokens


SIZES = [
    Size("one sample", 1, 1, 16, 16),
    Size("a step", 64, 8, 256, 512),
    Size("10x the groups", 640, 8, 256, 512),
    Size("10x the length", 64, 8, 2560, 5120),
]


def heading(title, columns=SIZES):
    print(f"\n{title:48}" + "".join(f"{column.name:>20}" for column in columns), flush=True)


def row(title, work, columns=SIZES):
    """Times `work(column)` for each column, after a run of the first to warm up."""
    work(columns[0])
    print(f"{title:48}" + "".join(f"{_cell(work, column):>20}" for column in columns), flush=True)


def _cell(work, column):
    runs = []
    gc.collect()
    while sum(wall for wall, _ in runs) < _ENOUGH_S and len(runs) < _MOST_RUNS:
        wall, cpu = time.perf_counter(), time.process_time()
        work(column)
        runs.append((time.perf_counter() - wall, time.process_time() - cpu))
    wall, cpu = (1000 * median(each) for each in zip(*runs, strict=True))
    return f"{wall:.2f} ({cpu:.2f})" if wall < 10 else f"{wall:,.0f} ({cpu:,.0f})"
