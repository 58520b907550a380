"""A trainer of several processes, joined by Gloo on loopback, and the ways that it can wrap a model."""

import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from multiprocessing import get_context

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

CPU = torch.device("cpu")


class Ranks:
    """Processes that stay up, so that tests share the time they take to start."""

    def __init__(self, folder, size=2):
        context = get_context("forkserver")
        context.set_forkserver_preload([__name__, "peft", "tests.support.architectures"])
        self._processes = [ProcessPoolExecutor(1, context) for _ in range(size)]
        self.run_each([partial(_join, folder / "store", rank, size) for rank in range(size)])

    def run(self, function, *args, **options):
        """Calls a module-level function on every rank. Gives what each returned or raised."""
        return self.run_each([partial(function, *args, **options)] * len(self._processes))

    def run_each(self, calls):
        futures = [process.submit(call) for process, call in zip(self._processes, calls, strict=True)]
        return [future.exception(timeout=120) or future.result() for future in futures]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self._processes:
            for process in list(pool._processes.values()):
                process.kill()
            pool.shutdown()


def _join(store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=100), size, rank)


def is_block(module):
    return type(module).__name__.endswith(("DecoderLayer", "GPT2Block"))


def fsdp1(model, nested=True, **options):
    # A flat parameter is trained or frozen as a whole, so an adapter's matrices get units of their own.
    def is_unit(module):
        return is_block(module) or (hasattr(model, "peft_config") and _is_trained_linear(module))

    policy = partial(lambda_auto_wrap_policy, lambda_fn=is_unit) if nested else None
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=CPU, **options)


def _is_trained_linear(module):
    return isinstance(module, torch.nn.Linear) and module.weight.requires_grad


def fsdp2(model, shape=None, **options):
    shape = shape or (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in [*filter(is_block, model.modules()), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def checkpointed_and_compiled(wrap, model):
    model = wrap(model)
    apply_activation_checkpointing(model, check_fn=is_block)
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "fsdp1": fsdp1,
    "fsdp1 whole": partial(fsdp1, nested=False),
    "fsdp1 original": partial(fsdp1, use_orig_params=True),
    "fsdp1 mixed": partial(fsdp1, mixed_precision=MixedPrecision(torch.bfloat16, torch.float32)),
    "fsdp2": fsdp2,
    "fsdp2 mixed": partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
}


def train_step(model, learning_rate=0.5):
    """One step on the same tokens on every rank, so that an unwrapped model takes the same step."""
    ids = torch.arange(3, 35).view(2, 16)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], learning_rate)
    optimizer.step()
    optimizer.zero_grad()
