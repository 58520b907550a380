"""Times tokens as vLLM's core process collects them, the same way for a fleet and for stock vLLM.

Name `Clocked` as the engine's `worker_extension_cls`. It needs the worker in the core's process: one rank.
"""

import os
import time
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from statistics import median

LOG = "TOKEN_CLOCK_LOG"


class Clocked:
    pass


def _install():
    from vllm.v1.engine.core import EngineCore

    label = EngineCore._attach_weight_version
    log = Path(os.environ[LOG]).open("a", buffering=1)  # noqa: SIM115
    last = {}

    def label_and_time(core, outputs):
        label(core, outputs)
        now, version = time.monotonic(), core._weight_version
        ids = [out.request_id for step in outputs.values() for out in step.outputs if out.new_token_ids]
        before = [last[request] for request in ids if request in last]
        last.update(dict.fromkeys(ids, (now, version)))
        if before:
            crossing = max((now - then for then, old in before if old != version), default=0)
            log.write(f"{now} {now - min(before)[0]} {crossing} {len(ids)}\n")

    EngineCore._attach_weight_version = label_and_time


def _rows(log):
    return [[float(word) for word in line.split()] for line in log.read_text().splitlines()[:-1]]


def time_by_batch(log, since):
    """Where an engine's time went: its steps, by how many sequences each decoded."""
    limits = (4, 16, 64, 256)
    steps = [[] for _ in range(len(limits) + 1)]
    for (before, *_), (at, _, _, sequences) in pairwise(row for row in _rows(log) if row[0] > since):
        steps[bisect_left(limits, sequences)].append(at - before)
    titles = [*(f"up to {limit}" for limit in limits), "more"]
    return "; ".join(
        f"{title}: {len(times)} steps of {1e3 * median(times):.1f} ms, {sum(times):.1f} s"
        for title, times in zip(titles, steps, strict=True)
        if times
    )


def gaps(log, decoding_from, update_from):
    """In ms. The gap is added where a sequence changes version; the worst one anywhere after the update began."""
    rows = [row[:3] for row in _rows(log)]
    step = median(gap for at, gap, _ in rows if decoding_from < at < update_from)
    during = [row for row in rows if row[0] > update_from]
    return {
        "first token": 1e3 * (min(at for at, _, crossing in during if crossing) - update_from),
        "step": 1e3 * step,
        "added gap": 1e3 * (max(crossing for _, _, crossing in during) - step),
        "worst gap added": 1e3 * (max(gap for _, gap, _ in during) - step),
    }


if LOG in os.environ:
    _install()
