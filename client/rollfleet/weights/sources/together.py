"""Steps that a trainer's ranks take together, so that all get the same result or raise the same error."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from rollfleet.errors import RollfleetError, WeightsError
from rollfleet.weights.sources.base import Team

T = TypeVar("T")


def by_all(team: Team, step: Callable[[], T]) -> list[T]:
    """Each rank's result of a step. If it fails on any rank, it raises on all."""
    try:
        result = step()
    except BaseException as error:
        shared = error if isinstance(error, RollfleetError) else WeightsError(f"rank {team.rank} failed: {error!r}")
        with suppress(RollfleetError):
            team.gather(shared)
        raise
    results: list[Any] = team.gather(result)
    for other in results:
        if isinstance(other, RollfleetError):
            raise other
    return results


def by_first(team: Team, step: Callable[[], T]) -> T:
    result: T = by_all(team, lambda: step() if team.rank == 0 else None)[0]  # type: ignore[assignment]
    return result
