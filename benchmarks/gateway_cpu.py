"""The gateway's CPU per 256-token sample, from 2 to 256 engines, beside vllm-router's per request.

    python -m benchmarks.gateway_cpu --router .venv/router/bin/vllm-router

The gateway, its connections and the client are real. Engines are simulated in another process, and finish groups of 8.
vllm-router's workers answer at once with a stock reply.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from collections import deque

import aiohttp
import msgspec
import psutil
from aiohttp import web

from benchmarks.modelless_fleet import TOKEN, cpu_seconds, in_child, modelless_fleet, serve
from benchmarks.stock_server import free_port, own_process_group, wait_for_completion
from rollfleet import Client

TOKENS, GROUP, PROMPT = 256, 8, list(range(128))


def gateway_case(engines, in_flight, samples):
    # About 10,000 samples finish each second, however many are in flight.
    with (
        modelless_fleet(engines, in_flight, sample_s=in_flight / 10_000) as (gateway, url),
        Client(url, token=TOKEN) as client,
    ):
        before, started = cpu_seconds(gateway), time.monotonic()
        with client.stream([PROMPT] * (samples // GROUP), n=GROUP, max_tokens=TOKENS) as stream:
            deque(iter(lambda: len(stream.take(256)), 0), maxlen=0)
        cost, rate = 1e6 * (cpu_seconds(gateway) - before) / samples, samples / (time.monotonic() - started)
        print(
            f"Rollfleet, {engines} engines, {in_flight} in flight: {cost:.1f} µs per sample at {rate:.0f}/s", flush=True
        )


async def run_workers(report):
    logprobs = {"token_logprobs": [-1.2345678] * TOKENS, "tokens": ["word"] * TOKENS, "text_offset": [0] * TOKENS}
    choice = {"index": 0, "text": "word" * TOKENS, "token_ids": [12345] * TOKENS, "logprobs": logprobs}
    body = msgspec.json.encode({"id": "x", "object": "text_completion", "model": "m", "choices": [choice]})

    async def answer(request):
        await request.read()
        return web.Response(body=body, content_type="application/json")

    apps = [web.Application() for _ in range(2)]
    for app in apps:
        app.router.add_route("*", "/{path:.*}", answer)
    report([await serve(app) for app in apps])
    await asyncio.Future()


def router_case(program, requests):
    async def load(url):
        async def post_many(count):
            for _ in range(count):
                async with http.post(f"{url}/v1/completions", json={"model": "m", "prompt": PROMPT}) as reply:
                    await reply.read()

        async with aiohttp.ClientSession(raise_for_status=True) as http:
            await asyncio.gather(*(post_many(requests // 100) for _ in range(100)))

    with in_child(run_workers) as (_, workers):
        command = [program, "--host=127.0.0.1", f"--port={(port := free_port())}", "--worker-urls", *workers]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--log-level=error"]
        with own_process_group(command, stdout=subprocess.DEVNULL, stderr=sys.stderr) as process:
            wait_for_completion(url := f"http://127.0.0.1:{port}", process)
            before = cpu_seconds(router := psutil.Process(process.pid))
            asyncio.run(load(url))
            print(f"vllm-router, 2 workers: {1e6 * (cpu_seconds(router) - before) / requests:.1f} µs per request")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--router", help="the vllm-router program, installed in an environment of its own")
    options = parser.parse_args()
    for engines, in_flight, samples in (
        (2, 1024, 60_000),
        (16, 8192, 80_000),
        (2, 100_000, 200_000),
        (256, 100_000, 200_000),
    ):
        gateway_case(engines, in_flight, samples)
    if options.router:
        router_case(options.router, 20_000)


if __name__ == "__main__":
    main()
