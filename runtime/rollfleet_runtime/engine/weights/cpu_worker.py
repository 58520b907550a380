"""vLLM's CPU worker, with dense weights kept as they are loaded."""

from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.v1.worker.cpu_worker import CPUWorker

from rollfleet_runtime.engine.cpu_seeds import SeedsSurvivePrefill
from rollfleet_runtime.engine.kv_blocks import zero_windows_on_cpu
from rollfleet_runtime.engine.weights.rank import RankWeights


class CpuWorker(SeedsSurvivePrefill, CPUWorker):  # type: ignore[misc]
    def compile_or_warm_up_model(self) -> Any:
        zero_windows_on_cpu()
        runner = self.model_runner
        # vLLM makes these in a warm-up run, which an eager CPU engine skips.
        if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=self.model_config.dtype, device=self.device
            )
        return super().compile_or_warm_up_model()


class PolicyWorker(RankWeights, CpuWorker):
    def load_model(self, **options: Any) -> None:
        # vLLM's own choice hides a packed copy of each weight in a closure, where no update reaches it.
        utils.dispatch_cpu_unquantized_gemm = _use_plain_linear
        super().load_model(**options)

    def reload_weights(self, **options: Any) -> None:
        # vLLM packs experts only when it first makes their kernel, and would reload them unpacked.
        for layer in self.model_runner.get_model().modules():
            if isinstance(getattr(layer, "quant_method", None), UnquantizedFusedMoEMethod):
                layer.quant_method.moe_kernel = None
        super().reload_weights(**options)


def _use_plain_linear(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear
