"""Calls `controls` on engines."""

import asyncio
from collections.abc import Iterable
from typing import Any

from rollfleet.errors import UnavailableError
from rollfleet.manifest import POLICY
from rollfleet_runtime.fleet.cluster import EngineLostError
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.fleet.handle import EngineHandle

# An engine answers between steps, and a reload of weights can lie between two.
PATIENCE_S = 300.0


def running(fleet: Fleet, pool: str | None = POLICY) -> list[EngineHandle]:
    return fleet.roster.running(pool)


async def ask_all(engines: Iterable[EngineHandle], method: str, *args: Any) -> dict[EngineHandle, Any]:
    """Each engine's answer. One that is lost meanwhile gives none: its replacement starts with empty caches."""
    answers = {}

    async def ask(engine: EngineHandle) -> None:
        try:
            answers[engine] = await asyncio.wait_for(engine.call("control", method, *args), PATIENCE_S)
        except TimeoutError:
            raise UnavailableError(f"{engine.name} did not answer {method} in {PATIENCE_S:g} s.") from None
        except EngineLostError:
            await asyncio.wait([engine.ended], timeout=1)
            if not engine.ended.done():
                raise

    await asyncio.gather(*map(ask, engines))
    return answers


async def ask_one(fleet: Fleet, method: str) -> Any:
    for engine in running(fleet):
        if answers := await ask_all([engine], method):
            return answers[engine]
    raise UnavailableError(f"No engine can answer: {fleet.problem() or 'they are being replaced'}.")
