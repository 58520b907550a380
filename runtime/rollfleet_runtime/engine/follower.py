"""The ranks of an engine on a host other than its first. They take their orders from the first host's vLLM."""

import asyncio
from typing import Any

from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from rollfleet.errors import UnavailableError
from rollfleet_runtime.engine.config import build_config
from rollfleet_runtime.engine.forking import ForkedProcess
from rollfleet_runtime.engine.processes import (
    ranks_under,
    unlink_native_shared_memory,
    until_one_ends,
    watch_for_stopped,
)
from rollfleet_runtime.link.settings import EngineSettings, Rendezvous


class Follower:
    def __init__(self, settings: EngineSettings, meeting: Rendezvous, host_index: int) -> None:
        self._process = ForkedProcess(target=_run_ranks, args=(build_config(settings, meeting, host_index),))
        self._process.start()

    async def watch(self) -> None:
        """Ends only by raising."""
        unlink_native_shared_memory()
        await watch_for_stopped(asyncio.create_task(until_one_ends(ranks_under(self._process.pid or 0))))
        raise UnavailableError("a rank on another of its hosts has ended")


def _run_ranks(config: Any) -> None:
    MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)
