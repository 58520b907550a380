"""Named tensors that come one at a time, from a mapping, an iterator or a folder."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from rollfleet.errors import WeightsError
from rollfleet.weights.sources.held import is_sharded
from rollfleet.weights.sources.layout import Shapes, Step, empty_model, plan_steps

# What wrappers add to the names in `state_dict()` and `named_parameters()`.
WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def checked(pairs: Iterable[Any]) -> Iterator[tuple[str, Tensor]]:
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise WeightsError(
                f"expected (name, tensor) pairs, as `named_parameters()` gives, not {type(pair).__name__}"
            )
        if not isinstance(pair[1], Tensor):
            raise WeightsError(f"{pair[0]} is a {type(pair[1]).__name__}, not a torch tensor")
        yield pair[0], pair[1]


class Renamer:
    """Finds the step for a tensor that is named as a module would name it, from the served model's configuration."""

    def __init__(self, served: Shapes, config: Mapping[str, Any] | None) -> None:
        self._served = served
        self._steps: Callable[[], dict[str, Step]] = cache(
            lambda: _model_steps(json.dumps(config), tuple(served.items())) if config else {}
        )

    def plain(self, name: str) -> str:
        if name in self._served:
            return name
        return ".".join(piece for piece in name.split(".") if piece not in WRAPPER_NAMES).removeprefix("module.")

    def step(self, name: str, shape: tuple[int, ...]) -> Step:
        if self._served.get(name) != shape and name in self._steps():
            step = self._steps()[name]
            if step.convert is None or step.inputs[name] == shape:
                return step
        return Step({name: shape}, {name: shape})


def converted(pairs: Iterable[tuple[str, Tensor]], renamer: Renamer) -> Iterator[tuple[str, Tensor]]:
    waiting: dict[str, Tensor] = {}
    for given, tensor in pairs:
        name = renamer.plain(given)
        if is_sharded(tensor):
            raise WeightsError(f"{given} is sharded, but the first tensor was not: pass the module, or a mapping")
        if name in waiting:
            raise WeightsError(f"{given} was given twice")
        step = renamer.step(name, tuple(tensor.shape))
        # An iterator may use the same memory for its next tensor.
        waiting[name] = tensor.detach().clone() if len(step.inputs) > 1 else tensor.detach()
        if all(needed in waiting for needed in step.inputs):
            yield from step.run([waiting.pop(needed) for needed in step.inputs])
    yield from waiting.items()


@lru_cache(maxsize=4)
def _model_steps(config_json: str, served: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, Step]:
    """Only classes of the installed transformers are used: code that a configuration points to is never run."""
    if not find_spec("transformers"):
        return {}
    import transformers

    settings = json.loads(config_json)
    kind: Any = getattr(transformers, (settings.get("architectures") or [""])[0], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        return {}
    config = kind.config_class.from_dict(settings)
    shapes = {name: tuple(tensor.shape) for name, tensor in empty_model(kind, config).state_dict().items()}
    return {name: step for step in plan_steps(shapes, dict(served), kind, config, None) for name in step.inputs}
