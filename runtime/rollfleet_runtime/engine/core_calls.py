"""Runs in vLLM's core process: our changes to it on every engine, and the calls for readings and profiles."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.engine.core import EngineCore

from rollfleet_runtime.engine.kv_blocks import zero_new_blocks
from rollfleet_runtime.engine.rank_profile import start_profile, stop_profile
from rollfleet_runtime.engine.steps import send_packed

_pauses: list[float] = []


def install() -> None:
    send_packed()
    zero_new_blocks()
    EngineCore.take_readings = _take_readings
    # The core may send ranks a function, so they need no class of ours.
    EngineCore.start_rank_profiles = lambda core, steps: core.collective_rpc(start_profile, args=(steps,))
    EngineCore.stop_rank_profiles = lambda core: core.collective_rpc(stop_profile)


@contextmanager
def timed_pause() -> Iterator[None]:
    started = time.monotonic()
    yield
    _pauses.append(time.monotonic() - started)


def _take_readings(core: Any) -> tuple[float, list[float]]:
    """The share of the KV cache in use, and the pauses since the last call."""
    pauses, _pauses[:] = _pauses.copy(), []
    return core.scheduler.kv_cache_manager.usage, pauses
