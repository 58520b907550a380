"""What a weight update costs 64 decoding sequences and the trainer, beside stock vLLM 0.36's own paths.

    python -m benchmarks.weight_update --size 8B --shares 0.01 0.001 0.05 1 --cases keep recompute stock

The trainer shares the engine's GPU, so its scan competes with decoding. Each figure is a median, after a warm-up.
"""

import argparse
import asyncio
import itertools
import json
import os
import shutil
import tempfile
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks import stock_updates, token_clock
from benchmarks.models import DEVICE, ENGINE_ARGS, SHAPES, change, random_model
from rollfleet import AsyncClient
from tests.support.fleets import running_fleet
from tests.support.reference import worst_error

SEQUENCES = 64
PROMPTS = [torch.randint(512, (256,)).tolist() for _ in range(SEQUENCES)]
LONGEST = 8192
SETTLE_S = 0.8
ENGINE = ENGINE_ARGS | {
    "async_scheduling": True,
    "max_model_len": LONGEST,
    "max_num_seqs": SEQUENCES + 8,
    "kv_cache_memory_bytes": (14 << 30) if DEVICE == "cuda" else (1 << 29),
    "gpu_memory_utilization": 0.25 if DEVICE == "cuda" else 0.01,
}


class Bench:
    def __init__(self, size, folder, repeats):
        self.folder, self.repeats = folder, repeats
        self.log, self.checkpoint = folder / "tokens.log", folder / "model"
        self.model = random_model(size)
        self.model.save_pretrained(self.checkpoint)

    @asynccontextmanager
    async def decoding(self, load):
        """Gives a row, to which the gaps between tokens from then on are added."""
        task = asyncio.create_task(load())
        await self.steps(20)
        await asyncio.sleep(SETTLE_S / 2)
        steady = time.monotonic()
        await asyncio.sleep(SETTLE_S / 2)
        row, started = {}, time.monotonic()
        yield row
        await self.steps(20)
        row |= token_clock.gaps(self.log, steady, started)
        task.cancel()
        await asyncio.wait([task])

    async def steps(self, count):
        logged = self.log.read_bytes().count(b"\n")
        async with asyncio.timeout(60):
            while self.log.read_bytes().count(b"\n") < logged + count:
                await asyncio.sleep(0.05)

    async def report(self, title, once, repeats=None):
        """With one repeat there is no warm-up."""
        repeats = repeats or self.repeats
        rows = [await once() for _ in range(repeats + (repeats > 1))][-repeats:]
        print(f"{title:42}", "  ".join(f"{key} {median(row[key] for row in rows):.1f}" for key in rows[0]), flush=True)


async def fleet_case(bench, mode, shares):
    arguments = ENGINE | {"worker_extension_cls": "benchmarks.token_clock.Clocked"}
    spec = {"model": bench.checkpoint, "engineArgs": arguments, "rollout": {"onWeightUpdate": mode}}
    started = time.monotonic()
    with running_fleet(bench.folder / "fleet", spec, env={token_clock.LOG: str(bench.log)}) as fleet:
        status = fleet.status()
        print(
            f"ready in {time.monotonic() - started:.0f} s at version {status.version}: {status.engines[0].update_path}"
        )
        peak = watch_memory(fleet.gateway())
        async with AsyncClient(fleet.url, token=fleet.token) as client:

            async def load():
                await client.generate(PROMPTS, max_tokens=LONGEST - 300, ignore_eos=True)

            async def publish(**options):
                started = time.monotonic()
                published = await client.publish(bench.model, wait=False, **options)
                blocked = time.monotonic() - started
                await published
                returned = time.monotonic() - started
                megabytes = json.loads(max(fleet.state_dir.glob("weights/versions/*.json")).read_text())["size"] / 1e6
                return {"blocked": 1e3 * blocked, "published": 1e3 * returned, "MB": megabytes}

            def step(share, busy=True, snapshot="device"):
                async def once():
                    change(bench.model.parameters(), share)
                    if not busy:
                        return await publish(snapshot=snapshot)
                    async with bench.decoding(load) as row:
                        row |= await publish(snapshot=snapshot)
                    return row

                return once

            (group,) = await client.generate(PROMPTS[:1], max_tokens=32, ignore_eos=True)
            (old,) = group.samples
            fresh = worst_error({status.version: bench.model}, PROMPTS[0], old)
            await bench.report(f"{mode}, a new trainer's first publish", step(0, busy=False), repeats=1)
            for share in shares:
                await bench.report(f"{mode}, {share:.1%} changed", step(share), 1 if share > 0.3 else None)
            if mode == "keep":
                await bench.report(f"{mode}, {shares[0]:.1%}, engine idle", step(shares[0], busy=False))
                await bench.report(
                    f"{mode}, {shares[0]:.1%}, idle, snapshot on host", step(shares[0], False, "host"), 2
                )
            (group,) = await client.generate(PROMPTS[:1], max_tokens=32, ignore_eos=True)
            error = worst_error({fleet.status().version: bench.model}, PROMPTS[0], group.samples[0])
            stale = worst_error({status.version: bench.model}, PROMPTS[0], old)
            print(
                f"worst logprob error: {fresh:.2f} at the start, {error:.2f} at the end, {stale:.2f} if never updated"
            )
            print(f"the gateway's peak memory {peak() / 1e6:.0f} MB", flush=True)
        print(*[line for line in fleet.log_tail().splitlines() if "verified in" in line][-20:], sep="\n")
    if DEVICE == "cuda":
        torch.cuda.empty_cache()


async def stock_case(bench, shares):
    os.environ |= {token_clock.LOG: str(bench.log), "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "WARNING"}
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    extension = "benchmarks.stock_updates.StockUpdates"
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(bench.checkpoint), worker_extension_cls=extension, **ENGINE))
    numbers = itertools.count(1)

    async def generate(prompt, tokens):
        settings = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False)
        async for _ in llm.generate({"prompt_token_ids": prompt}, settings, str(next(numbers))):
            pass

    async def load():
        await asyncio.gather(*(generate(prompt, LONGEST - 300) for prompt in PROMPTS))

    def step(method, saved=None):
        async def once():
            async with bench.decoding(load) as row:
                if saved:
                    await asyncio.to_thread(bench.model.save_pretrained, saved)
                await stock_updates.update(llm, next(numbers), method, *([str(saved)] if saved else []))
            return row

        return once

    try:
        await llm.collective_rpc("hold_copy", args=(str(bench.checkpoint),))
        await llm.collective_rpc("hold_patch", args=(shares[0],))
        await bench.report(f"stock, sparse patch on the GPU, {shares[0]:.1%}", step("load_patch"))
        await bench.report("stock, second copy on the GPU", step("load_copy"))
        shutil.rmtree(bench.folder / "fleet", ignore_errors=True)
        await bench.report("stock, save and reload a checkpoint", step("load_folder", bench.folder / "saved"), 1)
    finally:
        llm.shutdown()


def watch_memory(process):
    seen = [0]

    def watch():
        while process.is_running():
            try:
                seen[0] = max(seen[0], process.memory_info().rss)
            except psutil.NoSuchProcess:
                return
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    return lambda: seen[0]


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SHAPES, default="8B")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.01])
    parser.add_argument("--cases", nargs="+", choices=["keep", "recompute", "stock"], default=["keep", "stock"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where checkpoints and the store go")
    options = parser.parse_args()
    print(f"{options.size}, {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, {os.cpu_count()} cores; ms")
    with tempfile.TemporaryDirectory(prefix="weight-update-", dir=options.folder) as folder:
        bench = Bench(options.size, Path(folder), options.repeats)
        for case in options.cases:
            if case == "stock":
                await stock_case(bench, options.shares)
            else:
                await fleet_case(bench, case, options.shares if case == "keep" else options.shares[:1])


if __name__ == "__main__":
    asyncio.run(main())
