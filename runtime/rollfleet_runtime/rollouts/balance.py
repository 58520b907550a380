"""Which running samples are worth moving. A move costs a prefill, so it must put spare capacity to work."""

from collections.abc import Iterable
from itertools import islice

from rollfleet_runtime.rollouts.work import Lane, Sample


def plan_moves(lanes: Iterable[Lane]) -> list[tuple[Lane, Lane, list[Sample]]]:
    """(from, to, samples), pairing the busiest lanes with the least busy. Call it when nothing is waiting."""
    by_load = sorted(lanes, key=lambda lane: len(lane.running))
    moves = []
    for light, heavy in islice(zip(by_load, reversed(by_load), strict=True), len(by_load) // 2):
        if count := _worth_moving(heavy, light):
            # The newest have the least cache to lose, and are the ones that vLLM has not started.
            newest = islice(reversed(heavy.running.values()), count)
            moves.append((heavy, light, list(newest)))
    return moves


def _worth_moving(heavy: Lane, light: Lane) -> int:
    load, spare_load = len(heavy.running), len(light.running)
    to_even = (load - spare_load) // 2
    nearly_idle = 4 * spare_load < load and spare_load <= light.max_num_seqs // 8
    if nearly_idle:
        return to_even
    return max(0, min(to_even, load - heavy.max_num_seqs, light.max_num_seqs - spare_load))
