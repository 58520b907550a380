"""Stock vLLM's own ways to update weights, each with its transport taken as free: the values are already on the GPU.

Name `StockUpdates` as the engine's `worker_extension_cls`, call `hold_copy` once, then `update`.
"""

import torch

from benchmarks.token_clock import Clocked
from rollfleet.weights.sources.folder import checkpoint_tensors, read_checkpoint


class StockUpdates(Clocked):
    def hold_copy(self, folder):
        self.copy = {name: tensor.to(self.device) for name, tensor in read_checkpoint(checkpoint_tensors(folder))}
        self.plan = None

    def hold_patch(self, share):
        from vllm.model_executor.model_loader.checkpoint_weight_patch import CheckpointWeightPatch

        self.patches = []
        for name, tensor in self.copy.items():
            index = (torch.rand(tensor.numel(), device=self.device) < share).nonzero()[:, 0]
            values = tensor.view(-1)[index]
            self.patches.append(CheckpointWeightPatch(name, tuple(tensor.shape), tensor.dtype, values, index.int()))

    def load_patch(self):
        from vllm.model_executor.model_loader.checkpoint_weight_patch import load_checkpoint_weight_patches

        load_checkpoint_weight_patches(self.model_runner.get_model(), self.patches)

    def load_copy(self):
        """Through the load plan of vLLM 0.36, its fastest path."""
        from vllm.config import set_current_vllm_config
        from vllm.distributed.weight_transfer.base import ParamMeta
        from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload
        from vllm.model_executor.model_loader.reload.plan import load_planned, plan_loads

        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            start_reload(model)
            self.plan = self.plan or plan_loads(model, [ParamMeta(n, t.dtype, t.shape) for n, t in self.copy.items()])
            load_planned(model, self.plan, self.copy.items())
            finish_reload(model, self.model_config, self.device)

    def load_folder(self, folder):
        self.reload_weights(weights_path=folder)


async def update(llm, version, method, *args):
    await llm.pause_generation(mode="keep", clear_cache=False)
    await llm.collective_rpc(method, args=args)
    await llm.update_weight_version(str(version))
    await llm.resume_generation()
