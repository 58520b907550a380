"""CPU per token on the OpenAI routes, outside vLLM's core: a fleet of one engine beside stock vLLM's API server.

    python -m benchmarks.openai_cpu

Both get the same requests, in turns. The fleet's figure adds up its engine's actor, its gateway and the gateway's
translator. Each figure is the median of the runs after a warm-up.
"""

import argparse
import asyncio
import os
import random
import string
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp
import msgspec

from benchmarks.models import DEVICE, SHAPES, random_model
from benchmarks.stock_server import stock_server
from benchmarks.throughput import ENGINE, GROUP
from tests.compat.samples import TEMPLATE, TOOLS
from tests.support.fleets import running_fleet
from tests.support.models import byte_tokenizer

PROMPT = 128
TURNS = 24
IDLE_S = 3
ARGUMENTS = ENGINE | {"max_model_len": 16_384, "tool_call_parser": "hermes", "enable_auto_tool_choice": True}
AS_TRL = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Server:
    url: str
    pids: list
    token: str | None = None


async def post(http, url, **fields):
    """The reply, or the event of a stream that holds its usage."""
    async with http.post(url, json={"model": "m", "ignore_eos": True, **fields}) as reply:
        text = await reply.read()
    return msgspec.json.decode(text.split(b"data: ")[-2] if "stream" in fields else text)


def words(rng):
    return "".join(rng.choices(string.ascii_lowercase + " ", k=PROMPT))


async def complete(http, server, rng, tokens, n, prompt=PROMPT, **fields):
    ids = [rng.randrange(3, 256) for _ in range(prompt)]
    return [await post(http, f"{server.url}/v1/completions", prompt=ids, n=n, max_tokens=tokens, **fields)]


async def chat(http, server, rng, tokens, n, **fields):
    fields |= {"messages": [{"role": "user", "content": words(rng)}], "tools": TOOLS}
    return [await post(http, f"{server.url}/v1/chat/completions", n=n, max_tokens=tokens, **fields)]


async def converse(http, server, rng, tokens, n):
    """One agent, whose turns add up to as many tokens as a group's. Only a fleet has sessions to record it in."""
    base, messages, replies = f"{server.url}/v1", [], []
    # A random model would put special tokens inside its replies, and they are left out of the text.
    turn = {"max_tokens": n * tokens // 96, "skip_special_tokens": False}
    if server.token:
        async with http.post(f"{base}/sessions") as opened:
            base = (await opened.json())["base_url"]
    for _ in range(TURNS):
        messages.append({"role": "user", "content": words(rng)})
        replies.append(await post(http, f"{base}/chat/completions", messages=messages, **turn))
        messages.append({"role": "assistant", "content": replies[-1]["choices"][0]["message"]["content"]})
    return replies


CASES = {
    "trl": (partial(complete, **AS_TRL), GROUP),
    "logprobs": (partial(complete, logprobs=0), GROUP),
    "streamed": (partial(complete, **STREAM), GROUP),
    "text": (complete, GROUP),
    "tools": (chat, GROUP),
    "tools-streamed": (partial(chat, **STREAM), GROUP),
    "long-prompts": (partial(complete, prompt=10 * PROMPT), GROUP),
    "large-group": (complete, 8 * GROUP),
    "session": (converse, GROUP),
}


def cpu_seconds(pid):
    """From the process's own clock, as clock_getcpuclockid(3) names it. /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


async def cost(server, case, samples, tokens, seed):
    """Each process's ms of CPU for 1,000 tokens."""
    ask, n = CASES[case]
    headers = {"Authorization": f"Bearer {server.token}"} if server.token else {}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=True) as http:
        before = [cpu_seconds(pid) for pid in server.pids]
        asks = (ask(http, server, random.Random(f"{case}{seed}/{group}"), tokens, n) for group in range(samples // n))
        counted = sum(reply["usage"]["completion_tokens"] for each in await asyncio.gather(*asks) for reply in each)
        return [1e6 * (cpu_seconds(pid) - start) / counted for pid, start in zip(server.pids, before, strict=True)]


def idle_cost(server):
    """ms of CPU a second, which a slow engine spreads over few tokens."""
    before = sum(map(cpu_seconds, server.pids))
    time.sleep(IDLE_S)
    return 1e3 * (sum(map(cpu_seconds, server.pids)) - before) / IDLE_S


def compare(options, fleet, stock):
    print(f"{'':16}{'Rollfleet':>10}{'vllm serve':>12}{'ratio':>7}   actor, gateway, translator")
    for case in options.only:
        runs = [
            [asyncio.run(cost(server, case, options.samples, tokens, seed)) for server in (fleet, stock)]
            for seed, tokens in enumerate([16] + [options.tokens] * options.repeats)
        ][1:]
        ours, theirs = (median(map(sum, each)) for each in zip(*runs, strict=True))
        parts = ", ".join(f"{median(part):.1f}" for part in zip(*(run[0] for run in runs), strict=True))
        print(f"{case:16}{ours:10.1f}{theirs:12.1f}{ours / theirs:7.2f}   {parts}", flush=True)
    print(f"{'idle, a second':16}{idle_cost(fleet):10.1f}{idle_cost(stock):12.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SHAPES, default="0.6B" if DEVICE == "cuda" else "tiny")
    parser.add_argument("--samples", type=int, default=512 if DEVICE == "cuda" else 64)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    print(f"{options.size} on {DEVICE}, {os.cpu_count()} cores: {options.samples} samples of {options.tokens} tokens")
    # The two servers share a GPU.
    arguments = ARGUMENTS | ({"gpu_memory_utilization": 0.4} if DEVICE == "cuda" else {})
    with tempfile.TemporaryDirectory(prefix="openai-cpu-") as name:
        model = random_model(options.size)
        model.save_pretrained(checkpoint := Path(name, "model"))
        byte_tokenizer(model.config.vocab_size).save_pretrained(checkpoint)
        (checkpoint / "chat_template.jinja").write_text(TEMPLATE)
        spec = {"model": checkpoint, "engineArgs": arguments | {"served_model_name": "m"}}
        # Ray would run the engine at a lower priority than the stock server.
        started = running_fleet(Path(name, "fleet"), spec, env={"RAY_worker_niceness": "0"})
        with started as fleet, stock_server(checkpoint, arguments) as stock:
            ours = Server(fleet.url, [], fleet.token)
            asyncio.run(cost(ours, "text", GROUP, 1, 0))
            gateway = fleet.gateway()
            (translator,) = (child for child in gateway.children() if "translator" in str(child.cmdline()))
            ours.pids = [fleet.status().engines[0].pid, gateway.pid, translator.pid]
            compare(options, ours, Server(stock.url, [stock.pid]))


if __name__ == "__main__":
    main()
