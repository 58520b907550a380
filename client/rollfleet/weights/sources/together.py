"""Steps that a trainer's ranks take together, so that all get the same result or raise the same error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rollfleet.errors import RollfleetError, WeightsError
from rollfleet.weights.sources.base import Team


def by_all[T](team: Team, step: Callable[[], T]) -> list[T]:
    """Each rank's result of a step. If it fails on any rank, it raises on all."""
    with _telling_of_failure(team):
        result = step()
    return _compare(team, result)


def by_first[T](team: Team, step: Callable[[], T]) -> T:
    result: T = by_all(team, lambda: step() if team.rank == 0 else None)[0]  # type: ignore[assignment]
    return result


@contextmanager
def agreed(team: Team) -> Iterator[None]:
    """A block with no collectives in it, which raises on every rank if it raises on one."""
    with _telling_of_failure(team):
        yield
    _compare(team, None)


@contextmanager
def _telling_of_failure(team: Team) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        cause = "it stopped publishing" if isinstance(error, GeneratorExit) else repr(error)
        told = error if isinstance(error, RollfleetError) else WeightsError(f"trainer rank {team.rank} failed: {cause}")
        with suppress(RollfleetError):
            team.gather(told)
        raise


def _compare[T](team: Team, result: T) -> list[T]:
    results = team.gather(result)
    for other in results:
        if isinstance(other, RollfleetError):
            raise other
    return results
