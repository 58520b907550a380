"""Watches vLLM load a model, between reading the checkpoint and preparing it for its kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from vllm.model_executor.model_loader import base_loader, utils

from rollfleet.errors import StoreError
from rollfleet.wire.weights import Catalog
from rollfleet_runtime.engine.weights.checkpoint import Checkpoint, find_checkpoint
from rollfleet_runtime.engine.weights.tracing import Trace, trace_loading, watch_new_tensors, watching_reads


class Loading:
    checkpoint: Checkpoint
    trace: Trace
    final_check: Callable[[], None] | None = None

    def check_against(self, catalog: Catalog) -> None:
        """Call once the model is warmed up."""
        if self.final_check:
            self.final_check()
            self.final_check = None
        shapes = {spec.name: spec.shape for spec in catalog.tensors}
        for spec in self.checkpoint.tensors:
            if spec.name in self.trace.used and shapes.get(catalog.tied.get(spec.name, spec.name)) != spec.shape:
                raise StoreError(f"the weight store belongs to another model: it has no {spec.name} {list(spec.shape)}")


@contextmanager
def traced_loading(vllm_config: Any) -> Iterator[Loading]:
    loading = Loading()
    prepare = base_loader.process_weights_after_loading

    def trace_and_prepare(model: Any, settings: Any, *args: Any, **kwargs: Any) -> None:
        if settings is not vllm_config.model_config or hasattr(loading, "trace"):  # A draft model.
            prepare(model, settings, *args, **kwargs)
            return
        utils.maybe_retie_word_embeddings(model, settings)
        loading.checkpoint = find_checkpoint(vllm_config)
        if settings.quantization and "quantization_config" not in loading.checkpoint.config:
            loading.trace = _untraced(loading.checkpoint, "it quantises weights as it loads them")
        else:
            loading.trace = trace_loading(model, loading.checkpoint.tensors)
        if settings.quantization:
            loading.trace.suspect("it is quantised")
        if vllm_config.parallel_config.enable_eplb:
            loading.trace.suspect("it moves experts between ranks")
        if loading.trace.doubt:
            prepare(model, settings, *args, **kwargs)
            return
        loading.final_check = watch_new_tensors(model, loading.trace)
        with patch.object(utils, "maybe_retie_word_embeddings"), watching_reads(loading.trace):
            prepare(model, settings, *args, **kwargs)

    with patch.object(base_loader, "process_weights_after_loading", trace_and_prepare):
        yield loading
    if not hasattr(loading, "trace"):
        loading.checkpoint = find_checkpoint(vllm_config)
        loading.trace = _untraced(loading.checkpoint, "its load format is not traced")


def _untraced(checkpoint: Checkpoint, doubt: str) -> Trace:
    return Trace(used={spec.name for spec in checkpoint.tensors}, doubt=doubt)
