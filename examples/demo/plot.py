"""The picture that the demo ends with: the reward, and what each engine did meanwhile."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rollfleet import Client, UnavailableError
from rollfleet.wire.status import EngineStatus, FleetStatus

# Seconds since the recording began, and the status then.
Timeline = list[tuple[float, FleetStatus]]

POLL_SECONDS = 0.25
STATE_COLOURS = {"starting": "#e0e0e0", "syncing": "#ffe08a", "draining": "#c9b8e8", "failed": "#f4a6a6"}


@contextmanager
def recording() -> Iterator[Timeline]:
    """The timeline grows until the block ends."""
    timeline: Timeline = []
    began, stop = time.monotonic(), threading.Event()

    def record() -> None:
        with Client(timeout=5) as client:
            while not stop.wait(POLL_SECONDS):
                with suppress(UnavailableError):
                    status = client.status()
                    timeline.append((time.monotonic() - began, status))

    thread = threading.Thread(target=record)
    thread.start()
    try:
        yield timeline
    finally:
        stop.set()
        thread.join()


def save_plot(path: Path, rewards: list[float], timeline: Timeline) -> None:
    names = sorted({engine.name for _, status in timeline for engine in status.engines})
    figure = Figure(figsize=(10, 3.5 + 1.6 * len(names)), layout="constrained")
    top, *rows = figure.subplots(1 + len(names), sharex=True, height_ratios=[2, *[1] * len(names)])
    draw_rewards(top, rewards, timeline)
    for name, axes in zip(names, rows, strict=True):
        axes.sharey(rows[0])
        draw_engine(axes, [(at, each) for at, status in timeline for each in status.engines if each.name == name])
    legend = {label: art for axes in rows for art, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    rows[-1].set(xlabel="Seconds", xlim=(0, timeline[-1][0]), ylim=(0, None))
    figure.savefig(path, dpi=120)


def draw_rewards(axes: Axes, rewards: list[float], timeline: Timeline) -> None:
    # The trainer publishes version 1 before its first step, and one more after each.
    first_seen = {status.version: at for at, status in reversed(timeline)}
    versions = sorted(first_seen)
    times = np.interp(np.arange(len(rewards)) + 2, versions, [first_seen[version] for version in versions])
    axes.plot(times, rewards, ".-", color="tab:green", markersize=3, linewidth=0.8)
    axes.set(title=f"GRPO for {len(rewards)} steps, each published as a version", ylabel="Mean reward", ylim=(0, 1.02))
    axes.grid(alpha=0.3)


def draw_engine(axes: Axes, seen: list[tuple[float, EngineStatus]]) -> None:
    rates = [engine.tokens_per_second for _, engine in seen]
    axes.fill_between([at for at, _ in seen], rates, step="pre", alpha=0.6, linewidth=0, label="sampling")
    for (start, engine), (end, _) in pairwise(seen):
        if colour := STATE_COLOURS.get(engine.state):
            axes.axvspan(start, end, color=colour, label=engine.state)
    updates = [at for (_, before), (at, engine) in pairwise(seen) if (engine.version or 0) > (before.version or 0)]
    axes.vlines(updates, 0, 0.1, "black", linewidth=0.5, transform=axes.get_xaxis_transform(), label="new weights")
    axes.set(ylabel=f"{seen[0][1].name}\ntokens/s")
