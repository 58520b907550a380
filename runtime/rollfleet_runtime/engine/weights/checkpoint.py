"""The tensors of the checkpoint that an engine starts from, and the catalog that a trace makes of them."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rollfleet.weights.sources.folder import checkpoint_tensors, read_checkpoint
from rollfleet.wire.weights import Catalog, TensorSpec
from rollfleet_runtime.engine.weights.tracing import Trace
from rollfleet_runtime.weights.base_model import base_folder

# transformers' name for the head, in every architecture that it can tie.
_HEAD = "lm_head.weight"
_FLOATS = {"float16", "bfloat16", "float32"}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    revision: str | None
    tensors: list[TensorSpec]
    tied: dict[str, str]
    config: dict[str, Any]
    dummy: bool


def find_checkpoint(vllm_config: Any) -> Checkpoint:
    settings = vllm_config.model_config
    dummy = vllm_config.load_config.load_format == "dummy"
    folder = base_folder(settings.model, settings.revision, not dummy, vllm_config.load_config.download_dir)
    tensors = _as_transformers_saves(settings) if dummy else dict(read_checkpoint(checkpoint_tensors(folder)))
    specs = [
        TensorSpec(name, tuple(tensor.shape), _dtype_name(tensor.dtype)) for name, tensor in sorted(tensors.items())
    ]
    revision = None if Path(settings.model).is_dir() else folder.name
    config = json.loads((folder / "config.json").read_bytes())
    return Checkpoint(folder, revision, specs, _tied(tensors, settings), config, dummy)


def catalog_of(checkpoint: Checkpoint, trace: Trace, model_dtype: torch.dtype) -> Catalog:
    """A tensor is served in the dtype that the engine holds it in."""
    floats = Counter[str]()
    for spec in checkpoint.tensors:
        floats[spec.dtype] += spec.nbytes if spec.dtype in _FLOATS else 0
    usual = floats.most_common(1)[0][0]

    def served(spec: TensorSpec) -> TensorSpec:
        if spec.name in trace.held_as and {spec.dtype, held := _dtype_name(trace.held_as[spec.name])} <= _FLOATS:
            return TensorSpec(spec.name, spec.shape, held)
        cast = spec.dtype == usual and "quantization_config" not in checkpoint.config
        return TensorSpec(spec.name, spec.shape, _dtype_name(model_dtype)) if cast else spec

    own = [spec for spec in checkpoint.tensors if spec.name not in checkpoint.tied]
    return Catalog(
        tensors=[served(spec) for spec in own if spec.name in trace.used],
        tied=checkpoint.tied,
        unused=[spec.name for spec in own if spec.name not in trace.used],
        config=checkpoint.config,
    )


def _tied(tensors: dict[str, torch.Tensor], settings: Any) -> dict[str, str]:
    configs = (settings.hf_config, settings.hf_text_config)
    if not (
        any(getattr(c, "tie_word_embeddings", False) for c in configs) or settings.word_embeddings_untied_by_checkpoint
    ):
        return {}
    shape = (settings.get_vocab_size(), settings.get_hidden_size())
    tables = sorted(name for name, tensor in tensors.items() if tensor.shape == shape)
    heads = [name for name in tables if name.endswith(_HEAD)]
    # Other tables can have the same shape, such as a draft model's, but those lie deeper.
    embedding = min((name for name in tables if name not in heads), key=lambda name: name.count("."), default=None)
    if embedding is None:
        return {}
    # A head that was saved with values of its own is used as it is, whatever the config says.
    same = [name for name in heads if tensors[name].is_meta or torch.equal(tensors[name], tensors[embedding])]
    return dict.fromkeys(same if heads else [_HEAD], embedding)


def _as_transformers_saves(settings: Any) -> dict[str, torch.Tensor]:
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.from_pretrained(
        settings.model, revision=settings.revision, trust_remote_code=False
    )
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config).to(settings.dtype)
    return dict(revert_weight_conversion(model, model.state_dict()))


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
