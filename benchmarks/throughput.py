"""One engine three ways: tokens/s, the CPU spent outside vLLM's core, and the time to get a killed engine back.

    python -m benchmarks.throughput --size 0.6B

Every case samples the same groups of 8, with logprobs and text. Each figure is the median of the runs after a warm-up.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import aiohttp
import psutil

from benchmarks.models import DEVICE, ENGINE_ARGS, SHAPES, change, random_model
from benchmarks.recovery import time_replacement
from benchmarks.stock_server import CPU_MEMORY, ENVIRONMENT, stock_server
from tests.support.fleets import running_fleet
from tests.support.models import byte_tokenizer

GROUP = 8
ENGINE = {name: value for name, value in ENGINE_ARGS.items() if name != "skip_tokenizer_init"} | CPU_MEMORY
ENGINE |= {"max_model_len": 2048, "max_num_seqs": 256, "logprobs_mode": "processed_logprobs"}
ENGINE |= {"gpu_memory_utilization": 0.7} if DEVICE == "cuda" else {}


def measure(title, options, sample, front_ends=()):
    """`sample(prompts, tokens)` returns how many tokens it got."""
    rng, rates, costs = random.Random(0), [], []
    for run in range(options.repeats + 1):
        prompts = [[rng.randrange(3, 256) for _ in range(options.prompt)] for _ in range(options.samples // GROUP)]
        length = options.tokens if run else 16
        cpu, started = cpu_seconds(front_ends), time.monotonic()
        tokens = sample(prompts, length)
        rates.append(tokens / (time.monotonic() - started))
        costs.append(1e6 * (cpu_seconds(front_ends) - cpu) / tokens)
        assert tokens == len(prompts) * GROUP * length
    cost = f", {median(costs[1:]):.1f} ms of CPU per 1,000 tokens outside the core" if front_ends else ""
    print(f"{title:16} {median(rates[1:]):.0f} tokens/s{cost}", flush=True)


def cpu_seconds(pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def fleet_case(options, folder, model):
    spec = {"model": folder / "model", "engineArgs": ENGINE}
    with running_fleet(folder / "fleet", spec, standby=True) as fleet, fleet.client() as client:

        def sample(prompts, tokens):
            groups = client.generate(prompts, n=GROUP, max_tokens=tokens, ignore_eos=True)
            return sum(len(sample.logprobs) for sample in groups.samples)

        engine = fleet.wait_until(lambda status: status.engines[0].standby).engines[0]
        measure("Rollfleet", options, sample, [engine.pid, fleet.gateway().pid])
        change(model.parameters(), 0.01)
        client.publish(model)
        print(f"{'':16} killed, to a token from its replacement at version 1: {time_replacement(fleet, client):.1f} s")


def server_case(options, folder, _):
    async def sample(prompts, tokens):
        async def post(prompt):
            body = {"model": "m", "prompt": prompt, "n": GROUP, "max_tokens": tokens, "ignore_eos": True}
            async with http.post(
                f"{server.url}/v1/completions", json=body | {"logprobs": 0, "return_token_ids": True}
            ) as reply:
                return sum(len(choice["token_ids"]) for choice in (await reply.json())["choices"])

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as http:
            return sum(await asyncio.gather(*map(post, prompts)))

    with stock_server(folder / "model", ENGINE) as server:
        measure("vllm serve", options, lambda *work: asyncio.run(sample(*work)), [server.pid])
        print(f"{'':16} cold start, to its first token: {server.cold_start_s:.1f} s")


def in_process_case(options, folder, _):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(sample_in_process, options, folder).result()


def sample_in_process(options, folder):
    os.environ |= ENVIRONMENT
    from vllm import LLM, SamplingParams

    def sample(prompts, tokens):
        params = SamplingParams(n=GROUP, max_tokens=tokens, ignore_eos=True, logprobs=0, flat_logprobs=True)
        groups = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return sum(len(sample.token_ids) for group in groups for sample in group.outputs)

    llm = LLM(str(folder / "model"), **ENGINE)
    measure("vLLM in-process", options, sample)
    llm.llm_engine.engine_core.shutdown()


CASES = {"fleet": fleet_case, "in-process": in_process_case, "serve": server_case}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SHAPES, default="0.6B" if DEVICE == "cuda" else "tiny")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--samples", type=int, default=512 if DEVICE == "cuda" else 64)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"{options.size} on {DEVICE}, {os.cpu_count()} cores: {options.samples} samples of {options.tokens} tokens")
    with tempfile.TemporaryDirectory(prefix="throughput-") as name:
        model = random_model(options.size)
        model.save_pretrained(Path(name, "model"))
        byte_tokenizer(model.config.vocab_size).save_pretrained(Path(name, "model"))
        for case in options.cases:
            CASES[case](options, Path(name), model)


if __name__ == "__main__":
    main()
