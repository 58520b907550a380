"""Which fields of vLLM's requests the fleet honours. Any other is refused, unless it is null or has its default.

These are lists of what is allowed, so a field that a later vLLM adds is refused too.
"""

import dataclasses
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import msgspec
from pydantic import BaseModel
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from rollfleet.errors import InvalidRequestError
from rollfleet.wire.sampling import Sampling, StructuredOutputs
from rollfleet_runtime.compat.messages import Route

_SAMPLING = set(Sampling.__struct_fields__) - {"routed_experts", "reasoning_ended"}
# These shape only the reply, which vLLM's own code writes.
_OUTPUT = {"output_kind", "spaces_between_special_tokens"}
# vLLM sets these by itself.
_DERIVED = {"skip_clone", "flat_logprobs", "output_text_buffer_length", "skip_reading_prefix_cache"}
# A salt separates caches between tenants or versions. A fleet has one tenant, and salts by version itself.
_REQUEST = {"model", "stream", "stream_options", "request_id", "return_token_ids", "cache_salt"}
_OPENAI = {
    *(_REQUEST | (_SAMPLING | _OUTPUT) - {"detokenize", "output_kind"}),
    *("user", "echo", "response_format", "session_id", "return_tokens_as_token_ids"),
    *("add_special_tokens", "truncate_prompt_tokens", "truncation_side"),
}
_TEMPLATE = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs"}
_CHAT = {
    *(_OPENAI | _TEMPLATE),
    *("top_logprobs", "max_completion_tokens", "tool_choice", "parallel_tool_calls", "documents"),
    *("reasoning_effort", "include_reasoning", "return_prompt_text"),
}
_SUPPORTED: dict[Route, Collection[str]] = {
    "completions": {*_OPENAI, "prompt", "suffix"},
    "chat": _CHAT,
    "render": _CHAT,
    "generate": {
        *_REQUEST,
        *("token_ids", "features", "sampling_params", "output_mode", "reasoning_ended", "parse_context"),
    },
    "tokenize": {*_TEMPLATE, "model", "prompt", "add_special_tokens", "return_token_strs"},
    "detokenize": {"model", "tokens"},
}
_FEATURES = {"mm_hashes", "mm_placeholders", "kwargs_data", "mm_metadata"}
# OpenAI's defaults for fields that vLLM does not have.
_OPENAI_DEFAULTS = {"store": False, "best_of": 1, "service_tier": "auto", "modalities": ["text"]}

_SAMPLING_DEFAULTS = {
    field.name: field.default for field in msgspec.structs.fields(SamplingParams) if not field.name.startswith("_")
}
_GRAMMAR_DEFAULTS = {field.name: field.default for field in dataclasses.fields(StructuredOutputsParams)}


def read_request(route: Route, shape: Any, body: dict[str, Any]) -> Any:
    """`body` as vLLM's request model `shape`."""
    _refuse_others(body, _SUPPORTED[route], _defaults_of(shape))
    params = body.get("sampling_params")
    _refuse_others(params, _SAMPLING | _OUTPUT | _DERIVED, _SAMPLING_DEFAULTS, "sampling_params.")
    grammar = (params if isinstance(params, dict) else body).get("structured_outputs")
    _refuse_others(grammar, StructuredOutputs.__struct_fields__, _GRAMMAR_DEFAULTS, "structured_outputs.")
    _refuse_others(body.get("features"), _FEATURES, {}, "features.")
    request = shape.model_validate(body)
    for name in ("stream_options", "response_format", "tool_choice"):
        if isinstance(part := getattr(request, name, None), BaseModel):
            _refuse_others(part.model_extra, (), {}, f"{name}.")
    return request


def sampling_of(params: Any, **more: Any) -> Sampling:
    """The fleet's form of vLLM's `SamplingParams`, which a tool parser may have changed since they were read."""
    values = {name: getattr(params, name) for name in _SAMPLING_DEFAULTS}
    _refuse_others(values, _SAMPLING | _OUTPUT | _DERIVED, _SAMPLING_DEFAULTS)
    given = {name: values[name] for name in _SAMPLING if values[name] != []}
    if params.structured_outputs:
        grammar = dataclasses.asdict(params.structured_outputs)
        _refuse_others(grammar, StructuredOutputs.__struct_fields__, _GRAMMAR_DEFAULTS, "structured_outputs.")
        given["structured_outputs"] = {name: grammar[name] for name in StructuredOutputs.__struct_fields__}
    try:
        return msgspec.convert({**given, **more, "detokenize": False}, Sampling)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"Bad sampling argument: {error}") from None


@cache
def _defaults_of(shape: type[BaseModel]) -> dict[str, Any]:
    return _OPENAI_DEFAULTS | {name: field.default for name, field in shape.model_fields.items()}


def _refuse_others(given: object, supported: Collection[str], defaults: Mapping[str, Any], prefix: str = "") -> None:
    for name, value in given.items() if isinstance(given, dict) else ():
        if name not in supported and value is not None and value != defaults.get(name):
            raise InvalidRequestError(f"Rollfleet does not support `{prefix}{name}`. Leave it out.")
