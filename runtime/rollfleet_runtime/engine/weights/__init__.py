"""Weights inside an engine: `control` in the actor, `core` in vLLM's core process, and the rest in each rank."""

from typing import Any

from rollfleet_runtime.engine.weights.control import EngineWeights

__all__ = ["EngineWeights", "engine_arguments"]

# The ranks that vLLM's LoRA kernels are built for.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def engine_arguments(device: str, policy: bool, lora_rank: int | None) -> dict[str, Any]:
    """What vLLM must be started with."""
    if not policy:
        return {"worker_cls": f"{__name__}.cpu_worker.CpuWorker"} if device == "cpu" else {}
    arguments: dict[str, Any] = {
        "worker_cls": f"{__name__}.{device}_worker.PolicyWorker",
        "scheduler_cls": f"{__name__}.core.make_scheduler",
    }
    if lora_rank:
        rank = next((size for size in _LORA_RANKS if size >= lora_rank), lora_rank)
        arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
    return arguments
