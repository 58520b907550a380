"""Builds vLLM's request handlers for a model, as its API server does, around the fleet in place of an engine."""

import asyncio
from collections.abc import AsyncGenerator
from types import SimpleNamespace
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.launch import make_arg_parser  # Its home differs between releases.
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.platforms import current_platform
from vllm.renderers import renderer_from_config
from vllm.sampling_params import RequestOutputKind
from vllm.utils.argparse_utils import FlexibleArgumentParser

from rollfleet.wire.limits import MAX_SAMPLES_PER_GROUP
from rollfleet_runtime.compat.messages import Model
from rollfleet_runtime.compat.translator.columns import accept_columns
from rollfleet_runtime.compat.translator.exchange import current
from rollfleet_runtime.compat.translator.features import sealed
from rollfleet_runtime.compat.translator.fields import sampling_of
from rollfleet_runtime.compat.translator.splicing import splice_before_tokenizing

# No sampling default comes from the model's files.
_FIXED_ARGUMENTS: dict[str, Any] = {"generation_config": "vllm", "override_generation_config": {}}
# These would need an engine beside this process: one shares memory with it, and the other asks for its GPU.
_FIXED_ARGUMENTS |= {"mm_processor_cache_type": "lru", "return_sampling_mask": False}


class FleetEngine:
    """What the handlers take for an `AsyncLLM`."""

    errored = False
    input_processor = None

    def __init__(self, given: dict[str, Any]) -> None:
        arguments = AsyncEngineArgs(**given | _FIXED_ARGUMENTS)
        self.model_config = arguments.create_model_config()
        # No model runs here, so this host need not have its kernels, nor all that vLLM's CPU platform asks for.
        self.model_config.quantization = None
        current_platform.check_and_update_config = lambda _: None
        grammars = arguments.create_structured_outputs_config()
        self.vllm_config = VllmConfig(model_config=self.model_config, structured_outputs_config=grammars)
        # A group may be larger than an engine's batch.
        self.vllm_config.scheduler_config.max_num_seqs = MAX_SAMPLES_PER_GROUP
        self.renderer = renderer_from_config(self.vllm_config)
        self._routes_experts = bool(given.get("enable_return_routed_experts"))

    def check_admission(self, samples: int) -> None:
        """The gateway's backlog decides that."""

    def generate(
        self,
        prompt: dict[str, Any],
        params: Any,
        request_id: str,
        session_id: str | None = None,
        reasoning_ended: bool | None = None,
        **_: Any,
    ) -> AsyncGenerator[Any]:
        """Not a generator itself, so that a refusal comes before a stream has begun."""
        whole = params.output_kind == RequestOutputKind.FINAL_ONLY
        sampling = sampling_of(params, routed_experts=self._routes_experts and whole, reasoning_ended=reasoning_ended)
        return current.get().sample(prompt, params, sampling, self.renderer.tokenizer, session_id)


async def build_handlers(model: Model) -> Any:
    """The state of vLLM's application."""
    given = msgspec.json.decode(model.engine_args) | {"model": model.source}
    options = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    options.model = model.source
    options.tool_call_parser = given.pop("tool_call_parser", None)
    options.enable_auto_tool_choice = given.pop("enable_auto_tool_choice", bool(options.tool_call_parser))
    engine = await asyncio.to_thread(FleetEngine, given)
    options.structured_outputs_config = engine.vllm_config.structured_outputs_config
    await init_app_state(engine, state := SimpleNamespace(), options, ("generate",))
    # The gateway has already matched the request's model to a pool.
    state.openai_serving_models.is_base_model = lambda _: True
    state.openai_serving_models.model_name = lambda _=None: current.get().order.name
    splice_before_tokenizing(engine.renderer, lambda: current.get().splicer)
    accept_columns(state.openai_serving_completion)
    extract = state.serving_render._extract_mm_features
    state.serving_render._extract_mm_features = lambda prompt, **how: sealed(
        extract(prompt, **how), prompt, model.source
    )
    return state
