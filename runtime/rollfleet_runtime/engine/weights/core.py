"""Runs in vLLM's core process, which imports it to make the scheduler, and gives that process two things.

A commit is one call, so nothing but the swap lies between the pause and the resume. And a request takes its cache salt
when it is scheduled, not when it is sent, so one that waited through an update cannot hit the old version's cache.
"""

from concurrent.futures import Future
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore

from rollfleet_runtime.engine.core_calls import timed_pause


class _Salting(Scheduler):  # type: ignore[misc]
    cache_salt = "0"

    def _get_local_prefix_cache_hit(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        # An image's encoding is cached under its identifier, which knows nothing of weights either.
        for image in request.mm_features or ():
            image.identifier = f"{image.identifier.partition('@version')[0]}@version{self.cache_salt}"
        if request.cache_salt != self.cache_salt:
            request.cache_salt = self.cache_salt
            request.block_hashes.clear()
            request.update_block_hashes()
        return super()._get_local_prefix_cache_hit(request, *args, **kwargs)


class _AsyncSalting(_Salting, AsyncScheduler):  # type: ignore[misc]
    pass


def make_scheduler(vllm_config: Any, **options: Any) -> Any:
    EngineCore.commit_weights = _commit_weights
    kind = _AsyncSalting if vllm_config.scheduler_config.async_scheduling else _Salting
    return kind(vllm_config=vllm_config, **options)


def _commit_weights(core: Any, version: int, recompute: bool) -> Future[None]:
    """If the swap fails the scheduler stays paused: nothing is sampled from weights that were not proved."""
    committed: Future[None] = Future()
    was_paused = core.is_scheduler_paused()

    def swap(paused: Future[None] | None) -> None:
        try:
            if paused:
                paused.result()
            with timed_pause():
                core.collective_rpc("swap_weights")
                core.set_weight_version(str(version))
            core.scheduler.cache_salt = str(version)
            if not was_paused:
                core.resume_scheduler()
                # This may be the core's last act before it blocks on its queue.
                core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
        except Exception as error:
            committed.set_exception(error)
        else:
            committed.set_result(None)

    # The pause ends once no step is in flight, so every token keeps the label of the weights that sampled it.
    if paused := core.pause_scheduler("keep", recompute):
        paused.add_done_callback(swap)
    else:
        swap(None)
    return committed
