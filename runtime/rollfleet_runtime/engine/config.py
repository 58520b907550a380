"""vLLM's configuration for an engine: our defaults, then the user's arguments, then what the fleet decides."""

import dataclasses
import difflib
import zlib
from typing import Any

from vllm.config.logging import LoggingConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.triton_utils import HAS_TRITON
from vllm.usage.usage_lib import UsageContext

from rollfleet.errors import InvalidRequestError
from rollfleet_runtime.engine.weights import engine_arguments
from rollfleet_runtime.link.settings import EngineSettings, Rendezvous

_DEFAULTS = {"logprobs_mode": "processed_logprobs", "disable_log_stats": True, "use_tqdm_on_load": False}
# On CPU, gpu_memory_utilization is the share of all RAM that must be free; the cache is sized below.
_CPU_DEFAULTS = {"enforce_eager": True, "gpu_memory_utilization": 0.01}
# Arguments of vLLM's API server, which the OpenAI routes read.
_FOR_THE_GATEWAY = ("tool_call_parser", "enable_auto_tool_choice")
_CPU_CACHE_TOKENS = 131_072
_CPU_CACHE_BYTES = 2**30


def build_config(settings: EngineSettings, meeting: Rendezvous, host_index: int) -> Any:
    given = {name: value for name, value in settings.engine_args.items() if name not in _FOR_THE_GATEWAY}
    _refuse_unknown(given)
    if given.get("enable_return_routed_experts") and not HAS_TRITON:
        # vLLM's own error advises a model runner that cannot run without Triton.
        raise InvalidRequestError("enable_return_routed_experts needs Triton's kernels. Use a GPU, or remove it.")
    arguments: dict[str, Any] = {
        **_DEFAULTS,
        "logging_config": LoggingConfig(formatter="json"),
        **(_CPU_DEFAULTS if settings.device == "cpu" else {}),
        **given,
        **engine_arguments(settings.device, settings.policy, settings.lora_rank),
        "model": settings.model,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "pipeline_parallel_size": settings.pipeline_parallel_size,
        "seed": zlib.crc32(f"{given['seed']}/{settings.name}".encode()) >> 1 if "seed" in given else meeting.seed,
    }
    if settings.device == "cpu":
        # There is no device memory to free, but the engine still goes through sleep's steps.
        arguments.pop("enable_sleep_mode", None)
    if settings.model_revision:
        arguments["revision"] = settings.model_revision
    if settings.tensor_parallel_size * settings.pipeline_parallel_size > 1:
        arguments["distributed_executor_backend"] = "mp"
    if settings.hosts > 1:
        arguments |= {"nnodes": settings.hosts, "node_rank": host_index}
        arguments |= {"master_addr": meeting.address, "master_port": meeting.port}
    config = AsyncEngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER, headless=host_index > 0)
    if settings.device == "cpu" and not config.cache_config.kv_cache_memory_bytes:
        config.cache_config.kv_cache_memory_bytes = _cpu_cache_bytes(config)
    if settings.device == "cpu" and config.model_config.use_mla:
        # vLLM's CPU rotary kernel gives wrong values under latent attention.
        kept = [op for op in config.compilation_config.custom_ops if op[1:] != "rotary_embedding"]
        config.compilation_config.custom_ops = [*kept, "-rotary_embedding"]
    return config


def _refuse_unknown(given: dict[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for name in given:
        if name not in known:
            hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, n=1))
            raise InvalidRequestError(f"engineArgs has {name}, which this vLLM does not know.{hint}")


def _cpu_cache_bytes(config: Any) -> int:
    """Enough for a full batch of a small model, and never too little for one sample of the greatest length."""
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    per_token = 2 * heads * model.get_head_size() * model.dtype.itemsize
    longest = per_token * (model.max_model_len + 4 * config.cache_config.block_size)
    return int(max(longest, min(per_token * _CPU_CACHE_TOKENS, _CPU_CACHE_BYTES)))
