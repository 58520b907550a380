"""What the control and information routes ask of each engine. These run in its actor, on its `AsyncLLM`."""

from typing import Any

import pydantic


async def pause(llm: Any, clear_cache: bool) -> None:
    await llm.pause_generation(mode="keep", clear_cache=clear_cache)


async def resume(llm: Any) -> None:
    await llm.resume_generation()


async def reset_prefix_cache(llm: Any, reset_running_requests: bool, reset_external: bool) -> bool:
    return bool(await llm.reset_prefix_cache(reset_running_requests, reset_external))


async def reset_mm_cache(llm: Any) -> None:
    await llm.reset_mm_cache()


async def reset_encoder_cache(llm: Any) -> None:
    await llm.reset_encoder_cache()


async def configuration(llm: Any) -> dict[str, Any]:
    adapter = pydantic.TypeAdapter(type(llm.vllm_config))
    return dict(adapter.dump_python(llm.vllm_config, mode="json", fallback=str, warnings=False))


async def version(llm: Any) -> str:
    import vllm

    return str(vllm.__version__)
