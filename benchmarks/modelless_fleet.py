"""A real gateway in a process of its own, in front of engines that run no model.

The engines live in another process. They send progress each second, and finish each group at a moment of its own, with
as many random tokens as it may have.
"""

import asyncio
import multiprocessing
import random
from contextlib import contextmanager
from functools import cache

import msgspec
import numpy as np
import psutil
from aiohttp import web

from benchmarks.stock_server import free_port
from rollfleet.wire.samples import Completion, Tokens
from rollfleet_runtime.compat.routes import Compat
from rollfleet_runtime.gateway import tune_garbage_collector
from rollfleet_runtime.gateway.app import build_app
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.link import connection
from rollfleet_runtime.link.messages import Done, Progress, Run
from rollfleet_runtime.link.settings import EngineInfo, ModelLimits
from tests.support.simulated_cluster import SimulatedCluster, SimulatedProcess, simulated_fleet, spec_of

TOKEN = "token"
LIMITS = ModelLimits(vocabulary=32_000, max_model_len=16_384)
_SECRET = b"benchmark"
_BYTES_A_TOKEN = 12


@contextmanager
def modelless_fleet(engines, in_flight, sample_s=0.0, checkpoint=None):
    """Gives the gateway's process and its URL. With a `checkpoint`, for its tokenizer, it has the OpenAI routes."""
    with (
        in_child(_run_engines, sample_s) as (_, port),
        in_child(_run_gateway, port, engines, in_flight, checkpoint) as started,
    ):
        yield started


@contextmanager
def in_child(work, *args):
    """Gives the child's process, and the first thing that `work` reports."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(work(theirs.send, *args)))
    child.start()
    try:
        assert ours.poll(60), f"{work.__name__} did not start"
        yield psutil.Process(child.pid), ours.recv()
    finally:
        child.kill()


async def serve(app):
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    return f"http://127.0.0.1:{port}"


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


@cache
def _completion(length):
    draws = np.random.default_rng(0)
    ids = draws.integers(3, LIMITS.vocabulary, length, np.int32)
    tokens = Tokens(ids.tobytes(), (-draws.exponential(size=length)).astype("<f4").tobytes(), bytes(4 * length))
    return msgspec.Raw(msgspec.msgpack.encode(Completion(tokens, "length", text="word" * length)))


async def _run_engines(report, sample_s):
    async def engine(gateway):
        tokens = 0

        def finish(run):
            nonlocal tokens
            tokens -= len(run.legs) * run.sampling.max_tokens
            for leg in run.legs:
                gateway.send(Done(leg.ticket, _completion(run.sampling.max_tokens)))

        def beat():
            gateway.send(Progress(bytes(int(tokens * _BYTES_A_TOKEN / max(1, sample_s))), whole=True))
            loop.call_later(1, beat)

        beat()
        async for orders in gateway.frames():
            for run in (order for order in orders if isinstance(order, Run)):
                tokens += len(run.legs) * run.sampling.max_tokens
                loop.call_later(sample_s * random.uniform(0.75, 1.25), finish, run)

    loop = asyncio.get_running_loop()
    server = await connection.listen("127.0.0.1", _SECRET, engine)
    report(server.sockets[0].getsockname()[1])
    await server.serve_forever()


async def _run_gateway(report, engines_port, engines, in_flight, checkpoint):
    class Process(SimulatedProcess):
        async def start(self, _):
            where = {"address": "127.0.0.1", "port": engines_port, "secret": _SECRET}
            return EngineInfo(**where, pid=0, max_num_seqs=in_flight // engines, limits=LIMITS)

        async def connect(self, info):
            return await connection.connect(info)

        async def call(self, *_):
            return 0

    class Cluster(SimulatedCluster):
        async def launch(self, place):
            return Process(self, place)

    tune_garbage_collector()
    spec, backlog = spec_of(model=str(checkpoint or "none"), replicas=engines), Backlog()
    async with simulated_fleet(spec, Cluster()) as fleet:
        routes = Compat(fleet, backlog, spec, checkpoint, url="", token=TOKEN).routes() if checkpoint else []
        url = await serve(build_app(fleet, TOKEN, routes, backlog))
        while len(fleet.serving()) < engines:
            await asyncio.sleep(0.1)
        report(url)
        await asyncio.Future()
