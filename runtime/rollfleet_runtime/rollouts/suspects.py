"""Telling a request that kills engines from those that merely ran beside it.

A group that loses two engines without getting any further becomes a suspect. Suspects never share an engine, so two
more losses are the group's own doing, and it fails. Any progress clears it.

A group that cannot move starts again after each loss, and may need long to get further than before. While it samples
its way back, a loss says little against it, so a bounded number of those are excused.
"""

from rollfleet.wire.samples import Tokens
from rollfleet_runtime.rollouts.work import Group, Lane, Sample

SUSPECT_STRIKES = 2
FATAL_STRIKES = 4
EXCUSED_LOSSES = 12


def note_progress(reported: dict[Sample, Tokens]) -> None:
    for sample, tokens in reported.items():
        if len(tokens) > sample.furthest:
            sample.furthest = len(tokens)
            sample.group.strikes = 0


def blame(lane: Lane, reported: dict[Sample, Tokens]) -> Group | None:
    """Count the loss of `lane` against the groups on it. Returns the one that must fail, if any."""
    suspect = lane.suspect
    if suspect is not None and suspect.strikes >= SUSPECT_STRIKES and not suspect.ended:
        catching_up = any(each.group is suspect and len(tokens) < each.furthest for each, tokens in reported.items())
        if catching_up and suspect.excused < EXCUSED_LOSSES:
            suspect.excused += 1
            return None
        suspect.strikes += 1
        return suspect if suspect.strikes >= FATAL_STRIKES else None
    for group in {sample.group for sample in lane.running.values()}:
        if group.strikes < SUSPECT_STRIKES:
            group.strikes += 1
    return None


def is_free_for(lane: Lane, group: Group) -> bool:
    other = lane.suspect
    return other is None or other is group or other.ended or other.strikes < SUSPECT_STRIKES
