"""`engineArgs`: any vLLM engine argument, but for the few that the manifest sets in another place."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, WithJsonSchema
from pydantic_core import PydanticCustomError

from rollfleet.manifest.rules import VALIDATIONS
from rollfleet.manifest.values import FREE_FORM

# Argument -> its JSON type, and what to do instead.
_RESERVED = {
    "model": ("string", "set model beside engineArgs"),
    "tensor_parallel_size": ("integer", "set tensorParallelSize"),
    "pipeline_parallel_size": ("integer", "set pipelineParallelSize"),
    "data_parallel_size": ("integer", "set replicas"),
    "nnodes": ("integer", "set hostsPerEngine"),
    "enable_lora": ("boolean", "set lora"),
    "max_lora_rank": ("integer", "set lora.maxRank"),
    "hf_token": ("string", "put the token in a Secret and set hubTokenSecret"),
    "distributed_executor_backend": ("string", "Rollfleet starts the ranks itself"),
    "worker_cls": ("string", "Rollfleet's own worker updates the weights"),
    "scheduler_cls": ("string", "Rollfleet's own scheduler switches versions"),
    "max_loras": ("integer", "Rollfleet keeps the adapters that running samples need"),
    "max_cpu_loras": ("integer", "Rollfleet keeps the adapters that running samples need"),
}
# These choose the stored weights. CEL sees only declared properties, and the rules on updates compare them.
WEIGHT_ARGUMENTS = {
    "revision": "The model's branch, tag or commit on the hub.",
    "dtype": "The type that weights are served in.",
}


def _refusal(name: str) -> str:
    return f"{name} is not allowed in engineArgs: {_RESERVED[name][1]}"


def _normalise(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(arguments, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise _error(f"must hold only values that JSON can: {error}") from None
    normalised: dict[str, Any] = {}
    for key, value in arguments.items():
        name = key.replace("-", "_")
        if name in _RESERVED:
            raise _error(_refusal(name))
        if name in WEIGHT_ARGUMENTS and not isinstance(value, str | None):
            raise _error(f"{name} must be of type string")
        if normalised.setdefault(name, value) != value:
            raise _error(f"{name} is given twice, with different values")
    # The API server drops nulls, so they mean "unset" everywhere.
    return {name: value for name, value in normalised.items() if value is not None}


def _error(message: str) -> PydanticCustomError:
    return PydanticCustomError("rule", "{message}", {"message": message})


def _schema() -> dict[str, Any]:
    reserved = {
        spelling: {
            "type": kind,
            "description": f"Not allowed: {instead}.",
            VALIDATIONS: [{"rule": "false", "message": _refusal(name)}],
        }
        for name, (kind, instead) in _RESERVED.items()
        for spelling in (name, name.replace("_", "-"))
    }
    declared = {
        name: {"type": "string", "maxLength": 256, "description": text} for name, text in WEIGHT_ARGUMENTS.items()
    }
    return FREE_FORM | {"properties": declared | reserved}


EngineArgs = Annotated[dict[str, Any], AfterValidator(_normalise), WithJsonSchema(_schema())]
