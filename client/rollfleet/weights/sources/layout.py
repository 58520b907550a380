"""How a model's tensors become the served checkpoint's, by running transformers' own conversions backwards.

Which conversions apply depends on the checkpoint, and the trainer may have loaded another than the fleet's, or none.
So each candidate is tried on empty tensors, and the one that gives the served names and shapes is kept.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Step:
    """Makes checkpoint tensors from the fewest of the model's tensors that it can."""

    inputs: Shapes
    outputs: Shapes
    convert: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None

    def run(self, tensors: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        return zip(self.outputs, self.convert(tensors) if self.convert else tensors, strict=True)


def unchanged(shapes: Shapes) -> list[Step]:
    return [Step({name: shape}, {name: shape}) for name, shape in shapes.items()]


def empty_model(kind: type[Any], config: Any) -> Any:
    """A transformers model with no wrappers and no memory."""
    with torch.device("meta"):
        return kind(copy.deepcopy(config))


def plan_steps(shapes: Shapes, served: Shapes, kind: type[Any], config: Any, loaded_by: list[Any] | None) -> list[Step]:
    """The steps for a transformers model of class `kind`, whose checkpoint was `loaded_by` those conversions."""
    best: list[Step] = []
    most = -1
    for conversions in _candidates(kind, config, loaded_by):
        steps = _reversed(conversions, shapes, served, kind.base_model_prefix, config)
        fitting = sum(served.get(name) == shape for step in steps for name, shape in step.outputs.items())
        if fitting > most:
            best, most = steps, fitting
        if fitting == len(served):
            break
    return best


def _candidates(kind: type[Any], config: Any, loaded_by: list[Any] | None) -> Iterator[list[Any]]:
    if loaded_by is not None:
        yield loaded_by
    if find_spec("transformers.conversion_mapping"):  # New in transformers 5.
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange

        usual = get_model_conversion_mapping(empty_model(kind, config), add_legacy=False)
        yield [conversion for conversion in usual if not isinstance(conversion, PrefixChange)]
        yield usual
    yield []


def _reversed(conversions: list[Any], shapes: Shapes, served: Shapes, base_prefix: str, config: Any) -> list[Step]:
    def served_name(name: str) -> str:
        """Checkpoints of a bare model load into a model with a head, and the reverse."""
        spellings = (name, name.removeprefix(f"{base_prefix}."), f"{base_prefix}.{name}")
        return next((spelling for spelling in spellings if spelling in served), name)

    if not conversions:
        return [Step({name: shape}, {served_name(name): shape}) for name, shape in shapes.items()]

    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    backwards = [conversion.reverse_transform() for conversion in reversed(conversions)]
    converters = [transform for transform in backwards if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in backwards if not isinstance(transform, WeightConverter)]
    steps = []
    matches: dict[str, dict[str, str]] = {}
    for name in sorted(shapes, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, reverse=True)
        if pattern is None:
            steps.append(Step({name: shapes[name]}, {served_name(target): shapes[name]}))
        else:
            matches.setdefault(target, {})[name] = pattern
    for target, patterns in matches.items():
        first, pattern = next(iter(patterns.items()))
        converter = next(c for c in converters if c.rename_source_key(first)[1] == pattern)
        wanted = served.get(served_name(target), shapes[first])
        convert = partial(_convert, converter, target, patterns, wanted, config)
        made = convert([torch.empty(shapes[name], device="meta") for name in patterns])
        outputs = {served_name(name): tuple(tensor.shape) for name, tensor in made.items()}
        steps.append(Step({name: shapes[name] for name in patterns}, outputs, partial(_values, convert)))
    return steps


def _convert(
    converter: Any,
    target: str,
    patterns: dict[str, str],
    wanted: tuple[int, ...],
    config: Any,
    tensors: Sequence[Tensor],
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for (name, pattern), tensor in zip(patterns.items(), tensors, strict=True):
        converter.add_tensor(target, name, pattern, tensor)
    # A conversion that transposes only when needed asks the model for the shape to make: here, the served one.
    model = SimpleNamespace(get_parameter=lambda _: SimpleNamespace(shape=torch.Size(wanted)))
    made = converter.convert(target, model=model, config=config)
    return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


def _values(convert: Callable[[Sequence[Tensor]], dict[str, Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(convert(tensors).values())
