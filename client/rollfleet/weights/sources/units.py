"""Joins a trainer's weights to the checkpoint's layout, in units of work that one rank can do alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from rollfleet.weights.sources.held import Part, Weight, instance_of
from rollfleet.weights.sources.layout import Shapes, Step, plan_steps, unchanged
from rollfleet.weights.sources.tree import own_class

_plans: WeakKeyDictionary[Any, tuple[Shapes, Shapes, list[Step]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Unit:
    step: Step
    weights: tuple[Weight, ...]

    @property
    def parts(self) -> list[Part]:
        return list(dict.fromkeys(part for weight in self.weights for part in weight.parts))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def run(self, whole: Mapping[Part, Tensor]) -> Iterator[tuple[str, Tensor]]:
        return self.step.run([weight.build([whole[part] for part in weight.parts]) for weight in self.weights])


def steps_for(model: Any, weights: Mapping[str, Weight], served: Shapes) -> list[Step]:
    """Planned once for a model, and again only if it or the fleet changes shape."""
    shapes = {name: weight.shape for name, weight in weights.items()}
    if not instance_of(model, "transformers.modeling_utils", "PreTrainedModel"):
        return unchanged(shapes)
    if model not in _plans or _plans[model][:2] != (shapes, served):
        loaded_by = getattr(model, "_weight_conversions", None)
        _plans[model] = shapes, served, plan_steps(shapes, served, own_class(model), model.config, loaded_by)
    return _plans[model][2]


def units_of(weights: Mapping[str, Weight], steps: Sequence[Step], served: Shapes) -> list[Unit]:
    """Leaves out what the checkpoint has no need of: buffers, and second names of a tied tensor.

    Any other tensor that the fleet does not know stays in, to be refused by name.
    """
    units = [Unit(step, tuple(weights[name] for name in step.inputs)) for step in steps]
    known = [any(name in served for name in unit.step.outputs) for unit in units]
    sent = {(w.parts, w.shape) for unit, is_known in zip(units, known, strict=True) if is_known for w in unit.weights}
    return [
        unit
        for unit, is_known in zip(units, known, strict=True)
        if is_known or not all(w.is_buffer or (w.parts, w.shape) in sent for w in unit.weights)
    ]
