"""vLLM's GPU worker, with memory set aside for updates before the KV cache takes the rest."""

import torch
from vllm.v1.worker.gpu_worker import Worker

from rollfleet_runtime.engine.weights.rank import RankWeights

# A staged change takes three times the bytes of a bfloat16 weight, so this holds 2% of them. More wait on the host.
_STAGING_SHARE = 0.06


class PolicyWorker(RankWeights, Worker):  # type: ignore[misc]
    def determine_available_memory(self) -> int:
        available: int = super().determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes:
            return available
        self._reserved = min(self._reload_bytes() if self._loading.trace.doubt else self._patch_bytes(), available // 2)
        return available - self._reserved

    def staging_bytes(self) -> int:
        free, _ = torch.cuda.mem_get_info(self.device)
        return min(getattr(self, "_reserved", self._patch_bytes()), free // 2)

    def share_host_copy(self, paths: dict[str, str]) -> None:
        super().share_host_copy(paths)
        assert self._host_copy
        memory = self._host_copy.memory
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))

    def _patch_bytes(self) -> int:
        return int(_STAGING_SHARE * sum(weight.nbytes for weight in self.model_runner.get_model().parameters()))

    def _reload_bytes(self) -> int:
        """vLLM reloads a layer at a time: once as it is loaded, at two bytes a weight, and once as it is processed."""
        layers = self.model_runner.get_model().modules()
        return 4 * max(sum(weight.numel() for weight in layer.parameters(recurse=False)) for layer in layers)
