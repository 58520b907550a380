"""The gateway's CPU per 256-token sample, from 2 to 256 engines, beside vllm-router's per request.

    python -m benchmarks.gateway_cpu --router PATH/TO/vllm-router

The gateway, its connections and the client are real. Engines are simulated in another process: they send progress each
second, and finish each group of 8 at a moment of its own. vllm-router's workers answer at once with a stock reply.
"""

import argparse
import asyncio
import multiprocessing
import random
import subprocess
import sys
import time
from collections import deque
from contextlib import contextmanager

import aiohttp
import msgspec
import psutil
from aiohttp import web

from benchmarks.stock_server import free_port, own_process_group, wait_for_completion
from rollfleet import Client
from rollfleet.wire.samples import Completion, Tokens
from rollfleet_runtime.gateway import tune_garbage_collector
from rollfleet_runtime.gateway.app import build_app
from rollfleet_runtime.link import connection
from rollfleet_runtime.link.messages import Done, Progress, Run
from rollfleet_runtime.link.settings import EngineInfo
from tests.support.simulated_cluster import SimulatedCluster, SimulatedProcess, simulated_fleet, spec_of
from tests.support.simulated_engine import LIMITS

TOKENS, GROUP, PROMPT = 256, 8, list(range(128))
SECRET = b"benchmark"


@contextmanager
def in_child(work, *args):
    """Gives the child's process, and the first thing that `work` reports."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.Process(target=lambda: asyncio.run(work(theirs.send, *args)))
    child.start()
    try:
        assert ours.poll(60), f"{work.__name__} did not start"
        yield psutil.Process(child.pid), ours.recv()
    finally:
        child.kill()


async def run_engines(report, sample_s):
    columns = [bytes(4 * TOKENS)] * 3
    done = msgspec.Raw(msgspec.msgpack.encode(Completion(Tokens(*columns), "length", text="word" * TOKENS)))

    async def engine(gateway):
        running = 0

        def finish(legs):
            nonlocal running
            running -= len(legs)
            for leg in legs:
                gateway.send(Done(leg.ticket, done))

        def beat():
            gateway.send(Progress(bytes(int(running * 12 * TOKENS / max(1, sample_s))), whole=True))
            loop.call_later(1, beat)

        beat()
        async for orders in gateway.frames():
            for run in (order for order in orders if isinstance(order, Run)):
                running += len(run.legs)
                loop.call_later(sample_s * random.uniform(0.75, 1.25), finish, run.legs)

    loop = asyncio.get_running_loop()
    server = await connection.listen("127.0.0.1", SECRET, engine)
    report(server.sockets[0].getsockname()[1])
    await server.serve_forever()


async def run_gateway(report, engines_port, engines, in_flight):
    class Process(SimulatedProcess):
        async def start(self, _):
            where = {"address": "127.0.0.1", "port": engines_port, "secret": SECRET}
            return EngineInfo(**where, pid=0, max_num_seqs=in_flight // engines, limits=LIMITS)

        async def connect(self, info):
            return await connection.connect(info)

        async def call(self, *_):
            return 0

    class Cluster(SimulatedCluster):
        async def launch(self, place):
            return Process(self, place)

    tune_garbage_collector()
    async with simulated_fleet(spec_of(replicas=engines), Cluster()) as fleet:
        url = await serve(build_app(fleet, "token"))
        while len(fleet.serving()) < engines:
            await asyncio.sleep(0.1)
        report(url)
        await asyncio.Future()


async def serve(app):
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    return f"http://127.0.0.1:{port}"


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def gateway_case(engines, in_flight, samples):
    # About 10,000 samples finish each second, however many are in flight.
    with (
        in_child(run_engines, in_flight / 10_000) as (_, port),
        in_child(run_gateway, port, engines, in_flight) as (gateway, url),
        Client(url, token="token") as client,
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
