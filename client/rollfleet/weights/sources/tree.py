"""A module seen through what trainers wrap around it: DDP, FSDP, torch.compile, activation checkpointing and PEFT."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from rollfleet.errors import WeightsError
from rollfleet.weights.sources.held import Part, flat_parts, instance_of, part_of

DDP = ("torch.nn.parallel", "DistributedDataParallel")
FSDP1 = ("torch.distributed.fsdp", "FullyShardedDataParallel")
FSDP2 = ("torch.distributed.fsdp", "FSDPModule")
PEFT_MODEL = ("peft", "PeftModel")
TUNER_LAYER = ("peft.tuners.tuners_utils", "BaseTunerLayer")

# Each wrapper, by the name under which it holds the module that it wraps.
WRAPPERS = {
    "module": [DDP, ("torch.nn.parallel", "DataParallel")],
    "_fsdp_wrapped_module": [FSDP1],
    "_orig_mod": [("torch._dynamo.eval_frame", "OptimizedModule")],
    "_checkpoint_wrapped_module": [
        ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")
    ],
    "base_model": [PEFT_MODEL, ("peft", "PeftMixedModel")],
    "model": [("peft.tuners.tuners_utils", "BaseTuner")],
    "token_adapter": [("peft.utils.other", "TrainableTokensWrapper")],
}


def unwrap(module: Any) -> Any:
    """The module that does the work."""
    for name, inner in module._modules.items():
        if any(instance_of(module, *wrapper) for wrapper in WRAPPERS.get(name, ())):
            return unwrap(inner)
    if "modules_to_save" in module._modules and instance_of(module, "peft.utils.other", "ModulesToSaveWrapper"):
        copies = [module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save]
        return unwrap(copies[0] if copies and not module.disable_adapters else module.original_module)
    return module


def children(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Unlike `named_children`, gives a module that is used twice under both its names."""
    return ((name, unwrap(child)) for name, child in module._modules.items() if child is not None)


def own_class(module: nn.Module) -> type[Any]:
    """FSDP2 gives each module that it shards a new class, derived from the old one."""
    return type(module).__bases__[-1] if instance_of(module, *FSDP2) else type(module)


class Tree:
    """Finds the tensors of each module below a root. A tensor that is tied to another is the same `Part`."""

    def __init__(self, root: nn.Module) -> None:
        self.model = unwrap(root)
        self.peft_configs: dict[str, Any] = {}
        self._flattened: dict[nn.Module, dict[str, Part]] = {}
        self._parts: dict[int, Part] = {}
        for module in root.modules():
            self.peft_configs |= vars(module).get("peft_config", {})
            if instance_of(module, *PEFT_MODEL):
                _refuse_prompt_learning(module)
            if instance_of(module, *FSDP1):
                self._unflatten(module)
            if instance_of(module, *FSDP2):
                # A forward pass with no backward leaves a gathered, low-precision copy in place of the parameters.
                module.reshard()  # type: ignore[operator]

    def parameters(self, module: nn.Module) -> dict[str, Part]:
        return self._parts_of(module._parameters, "_flat_param") | self._flattened.get(module, {})

    def buffers(self, module: nn.Module) -> dict[str, Part]:
        return self._parts_of(module._buffers)

    def _parts_of(self, tensors: Mapping[str, Tensor | None], skipped: str = "") -> dict[str, Part]:
        return {
            name: self._parts.setdefault(id(tensor), part_of(tensor))
            for name, tensor in tensors.items()
            if tensor is not None and name != skipped
        }

    def _unflatten(self, wrapper: Any) -> None:
        if wrapper._handle is None:
            return
        if any(wrapper._handle.flat_param._param_extensions):
            raise WeightsError("FSDP1 around tensor parallelism cannot be published: use FSDP2 (`fully_shard`)")
        for (module, name), part in flat_parts(wrapper._handle).items():
            self._flattened.setdefault(module, {})[name] = part


def _refuse_prompt_learning(model: Any) -> None:
    if model.active_peft_config.is_prompt_learning:
        raise WeightsError(f"{model.active_peft_config.peft_type.value} learns a prompt, which is not in the weights")
