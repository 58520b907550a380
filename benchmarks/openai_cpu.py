"""CPU per token on /v1/completions, outside vLLM's core: a fleet of one engine beside stock vLLM's API server.

    python -m benchmarks.openai_cpu

Both get the same requests, each a group of 8. The fleet's figure adds up its engine's actor, its gateway and the
gateway's translator. Each figure is the median of the runs after a warm-up.
"""

import argparse
import asyncio
import os
import tempfile
from functools import partial
from pathlib import Path

import aiohttp
import msgspec

from benchmarks.models import DEVICE, SHAPES, random_model
from benchmarks.stock_server import stock_server
from benchmarks.throughput import ENGINE, GROUP, measure
from tests.support.fleets import running_fleet
from tests.support.models import byte_tokenizer

REQUESTS = {
    "as TRL asks": {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True},
    "text alone": {},
    "text, logprobs": {"logprobs": 0},
    "streamed": {"stream": True, "stream_options": {"include_usage": True}},
}


def sample(url, headers, fields, prompts, tokens):
    async def post(http, prompt):
        body = {"model": "m", "prompt": prompt, "n": GROUP, "max_tokens": tokens, "ignore_eos": True, **fields}
        async with http.post(f"{url}/v1/completions", json=body) as reply:
            text = await reply.read()
        # A stream's usage is in the event before its last.
        counted = text.split(b"data: ")[-2] if "stream" in fields else text
        return msgspec.json.decode(counted)["usage"]["completion_tokens"]

    async def post_all():
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=True) as http:
            return sum(await asyncio.gather(*(post(http, prompt) for prompt in prompts)))

    return asyncio.run(post_all())


def measure_all(options, url, headers, pids):
    for title, fields in REQUESTS.items():
        measure(f"  {title}", options, partial(sample, url, headers, fields), pids)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SHAPES, default="0.6B" if DEVICE == "cuda" else "tiny")
    parser.add_argument("--samples", type=int, default=512 if DEVICE == "cuda" else 64)
    parser.set_defaults(prompt=128, tokens=256, repeats=3)
    options = parser.parse_args()
    print(f"{options.size} on {DEVICE}, {os.cpu_count()} cores: {options.samples} samples of {options.tokens} tokens")
    with tempfile.TemporaryDirectory(prefix="openai-cpu-") as name:
        model = random_model(options.size)
        model.save_pretrained(checkpoint := Path(name, "model"))
        byte_tokenizer(model.config.vocab_size).save_pretrained(checkpoint)
        spec = {"model": checkpoint, "engineArgs": ENGINE | {"served_model_name": "m"}}
        with running_fleet(Path(name, "fleet"), spec) as fleet:
            print("Rollfleet")
            headers = {"Authorization": f"Bearer {fleet.token}"}
            sample(fleet.url, headers, {}, [[5]], 1)
            gateway = fleet.gateway()
            pids = [fleet.status().engines[0].pid, gateway.pid, *(child.pid for child in gateway.children())]
            measure_all(options, fleet.url, headers, pids)
        with stock_server(checkpoint, ENGINE) as server:
            print("vllm serve")
            measure_all(options, server.url, {}, [server.pid])


if __name__ == "__main__":
    main()
