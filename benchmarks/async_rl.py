"""Trained-on tokens/s when sample lengths have a long tail, beside two loops on stock vLLM 0.36.

    python -m benchmarks.async_rl

Each step takes `--batch` samples and ends in a weight update; training itself takes no time. Every case works through
the same prompts to their end, and its figure is the tokens trained on over the whole time, start and tail included.
A run needs several times `--staleness` steps, or it is all start and tail.

- fleet: `stream` with `max_staleness`, `onWeightUpdate: keep`, and a real publish of 1% changed weights.
- synchronous: sample a batch, then update from a second copy on the GPU.
- kept full: as many requests as the fleet may hold, and that update under a keep-pause. It has no way to hold work
  back, so samples that finish too stale are dropped.
"""

import argparse
import asyncio
import math
import os
import random
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch

from benchmarks import stock_updates, token_clock
from benchmarks.models import DEVICE, ENGINE_ARGS, SHAPES, change, random_model
from benchmarks.stock_server import CPU_MEMORY, ENVIRONMENT
from rollfleet import Prompt
from tests.support.fleets import running_fleet

PROMPT_TOKENS = 128


def engine_args(options):
    sizes = {"max_model_len": options.longest + PROMPT_TOKENS, "max_num_seqs": 2 * options.batch}
    memory = CPU_MEMORY or {"gpu_memory_utilization": options.gpu_memory}
    attention = {"attention_backend": options.attention} if DEVICE == "cuda" else {}
    return ENGINE_ARGS | sizes | memory | attention | {"logprobs_mode": "processed_logprobs"}


def workload(options, steps):
    rng = random.Random(0)
    for _ in range(steps * options.batch):
        length = min(options.longest, math.ceil(rng.lognormvariate(math.log(options.median), 1)))
        yield [rng.randrange(3, 512) for _ in range(PROMPT_TOKENS)], length


def report(title, tokens, started, note):
    seconds = time.monotonic() - started
    print(f"{title:12} {tokens / seconds:.0f} trained-on tokens/s ({tokens} in {seconds:.1f} s), {note}")
    print(f"{'':12} {token_clock.time_by_batch(Path(os.environ[token_clock.LOG]), started)}", flush=True)


def fleet_case(options, folder, model):
    arguments = engine_args(options) | {"worker_extension_cls": "benchmarks.token_clock.Clocked"}
    spec = {"model": folder / "model", "engineArgs": arguments, "rollout": {"onWeightUpdate": "keep"}}
    with running_fleet(folder / "fleet", spec) as fleet, fleet.client() as client:
        client.generate([[1] * PROMPT_TOKENS] * options.batch, max_tokens=4)
        for _ in range(2):
            change(model.parameters(), 0.01)
            version = client.publish(model, snapshot="device")
        prompts = (Prompt(ids, sampling={"max_tokens": length}) for ids, length in workload(options, options.steps))
        tokens, stalest, started = 0, 0, time.monotonic()
        with client.stream(prompts, max_staleness=options.staleness, ignore_eos=True) as stream:
            while groups := stream.take(options.batch):
                tokens += sum(len(sample.token_ids) for sample in groups.samples)
                stalest = max(stalest, version - min(group.oldest_version for group in groups))
                change(model.parameters(), 0.01)
                version = client.publish(model, snapshot="device")
        report("fleet", tokens, started, f"staleness at most {stalest}, {stream.resampled} groups sampled again")


class Stock:
    def __init__(self, options, folder):
        os.environ |= ENVIRONMENT
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        extension = {"worker_extension_cls": "benchmarks.stock_updates.StockUpdates", "disable_log_stats": True}
        self.llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(str(folder / "model"), **extension, **engine_args(options))
        )
        self.options, self.version = options, 0

    async def sample(self, ids, length):
        """Its length and its oldest version, with vLLM's leanest output settings."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        lean = {"flat_logprobs": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
        params = SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, **lean)
        (final,) = [out async for out in self.llm.generate({"prompt_token_ids": ids}, params, os.urandom(8).hex())]
        return len(final.outputs[0].token_ids), int(final.outputs[0].weight_versions[0].version)

    async def update(self):
        self.version += 1
        # The CPU back end cannot reload, so a run there only tries the loops out.
        await stock_updates.update(self.llm, self.version, "load_copy" if DEVICE == "cuda" else "check_health")

    async def synchronous(self):
        tokens, started = 0, time.monotonic()
        work = workload(self.options, self.options.synchronous_steps)
        while batch := list(islice(work, self.options.batch)):
            tokens += sum(length for length, _ in await asyncio.gather(*(self.sample(*each) for each in batch)))
            await self.update()
        report("synchronous", tokens, started, "staleness 0")

    async def kept_full(self):
        options, finished = self.options, asyncio.Queue()
        work = workload(options, options.steps)

        async def keep_one_running():
            for each in work:
                finished.put_nowait(await self.sample(*each))

        tokens, dropped, taken, started = 0, 0, 0, time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for _ in range(engine_args(options)["max_num_seqs"] * 9 // 8):
                tasks.create_task(keep_one_running())
            for _ in range(options.steps * options.batch):
                length, oldest = await finished.get()
                if self.version - oldest > options.staleness:
                    dropped += length
                    continue
                tokens, taken = tokens + length, taken + 1
                if taken % options.batch == 0:
                    await self.update()
        report("kept full", tokens, started, f"{dropped / (tokens + dropped):.0%} of its tokens dropped as too stale")


async def stock_case(options, folder):
    stock = Stock(options, folder)
    try:
        await stock.llm.collective_rpc("hold_copy", args=(str(folder / "model"),))
        await stock.update()
        await asyncio.gather(*(stock.sample([1] * PROMPT_TOKENS, 4) for _ in range(options.batch)))
        await stock.synchronous()
        await stock.llm.reset_prefix_cache()
        await stock.kept_full()
    finally:
        stock.llm.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SHAPES, default="8B")
    parser.add_argument("--cases", nargs="+", choices=["fleet", "stock"], default=["fleet", "stock"])
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--synchronous-steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--median", type=int, default=400)
    parser.add_argument("--longest", type=int, default=8192)
    parser.add_argument("--staleness", type=int, default=4)
    parser.add_argument("--gpu-memory", type=float, default=0.7, help="the engine's share; the trainer needs the rest")
    parser.add_argument("--attention", default="FLASH_ATTN", help="vLLM's attention back end, on a GPU")
    options = parser.parse_args()
    print(f"{options.size} on {DEVICE}, {os.cpu_count()} cores: {options.steps} steps of {options.batch} samples")
    with tempfile.TemporaryDirectory(prefix="async-rl-") as name:
        os.environ[token_clock.LOG] = str(Path(name, "clock"))
        model = random_model(options.size)
        model.save_pretrained(Path(name, "model"))
        if "fleet" in options.cases:
            fleet_case(options, Path(name), model)
        del model
        torch.cuda.empty_cache()
        if "stock" in options.cases:
            asyncio.run(stock_case(options, Path(name)))


if __name__ == "__main__":
    main()
