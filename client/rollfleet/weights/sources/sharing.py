"""Shares a model's units among ranks, so that each encodes an equal part and none holds much of the model at once.

Sharded tensors are gathered in rounds. Before each, the ranks tell each other whether all is well: one that has failed
would never join the collective, and the others would wait in it.
"""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rollfleet.errors import WeightsError
from rollfleet.weights.sources.base import Team
from rollfleet.weights.sources.held import Part
from rollfleet.weights.sources.together import agreed
from rollfleet.weights.sources.units import Unit

ROUND_BYTES = 256 << 20

Round = list[tuple[int, Unit]]


def plan_rounds(units: Sequence[Unit], ranks: int, round_bytes: int) -> list[Round]:
    """Each unit with its owner. In a round, a rank owns at most `round_bytes`, or one unit that is larger."""
    rounds: list[Round] = [[]]
    total, in_round = [0] * ranks, [0] * ranks
    for size, unit in sorted(((unit.nbytes, unit) for unit in units), key=lambda sized: -sized[0]):
        owner = total.index(min(total))
        if in_round[owner] and in_round[owner] + size > round_bytes:
            rounds.append([])
            in_round = [0] * ranks
        rounds[-1].append((owner, unit))
        total[owner] += size
        in_round[owner] += size
    return rounds


def own_tensors(units: Sequence[Unit], team: Team) -> Iterator[tuple[str, Tensor]]:
    """This rank's share. If it raises on one rank, or is closed early, it raises on all."""
    return _tensors(plan_rounds(units, team.size, ROUND_BYTES), team)


def first_rank_tensors(units: Sequence[Unit], team: Team) -> Iterator[tuple[str, Tensor]]:
    """Everything on rank 0, and nothing on the others."""
    return _tensors(plan_rounds(units, 1, ROUND_BYTES), team)


def _tensors(rounds: list[Round], team: Team) -> Iterator[tuple[str, Tensor]]:
    if team.size > 1 and len(set(team.gather(_fingerprint(rounds)))) > 1:
        raise WeightsError("the trainer's ranks hold tensors of different names or shapes, so they are not one model")
    if not any(part.gathered_on for work in rounds for _, unit in work for part in unit.parts):
        rounds = [[owned for work in rounds for owned in work]]  # Nothing is copied, so ranks need not keep in step.
    try:
        with agreed(team):
            _reserve(rounds[0], team.rank)
        for work, following in zip(rounds, [*rounds[1:], []], strict=True):
            gathered = _gather(work, team.rank)
            with agreed(team):
                while gathered:
                    yield from Unit.run(*gathered.popleft())
                _reserve(following, team.rank)
    except RuntimeError as error:
        raise WeightsError(f"the trainer's weights could not be read: {type(error).__name__}: {error}") from error


def _reserve(work: Round, rank: int) -> None:
    """Runs out of memory now, if it is going to, while the others can still be told. torch's cache keeps the room."""
    own = [part for owner, unit in work if owner == rank for part in unit.parts]
    largest = sorted((part for _, unit in work for part in unit.parts), key=lambda part: part.nbytes)[-1:]
    room = [
        torch.empty(part.nbytes, dtype=torch.uint8, device=part.gathered_on)
        for part in own + largest
        if part.gathered_on
    ]
    room.clear()


def _gather(work: Round, rank: int) -> deque[tuple[Unit, dict[Part, Tensor]]]:
    own: deque[tuple[Unit, dict[Part, Tensor]]] = deque()
    for owner, unit in work:
        if owner == rank:
            own.append((unit, {part: part.whole() for part in unit.parts}))
            continue
        for part in unit.parts:
            if part.gathered_on:
                part.whole()
    return own


def _fingerprint(rounds: list[Round]) -> bytes:
    described = [
        (unit.step.inputs, [(part.shape, part.dtype, not part.gathered_on) for part in unit.parts])
        for work in rounds
        for _, unit in work
    ]
    return hashlib.sha256(repr(described).encode()).digest()
