"""The real gateway routes on loopback, in a thread, in front of simulated engines."""

import asyncio
import socket
import threading
import time
from contextlib import AsyncExitStack

from aiohttp import web

from rollfleet import Client
from rollfleet_runtime.gateway.app import build_app
from rollfleet_runtime.gateway.backlog import Backlog
from tests.support.simulated_cluster import SimulatedCluster, SimulatedWeights, simulated_fleet, spec_of, until

TOKEN = "open-sesame"


class SimulatedGateway:
    def __init__(self, backlog=None, cluster=None, **spec):
        self.cluster = cluster or SimulatedCluster()
        self.weights = SimulatedWeights()
        self.backlog = backlog or Backlog()
        self._spec = spec_of(**spec)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.run(self._start())
        return self

    def __exit__(self, *_):
        self.run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._listener.close()

    def client(self, **options):
        return Client(self.url, token=TOKEN, **options)

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def wait_until(self, holds):
        self.run(until(holds, timeout=30, every=0.002))

    def publish(self, client=None):
        """With `client`, as if that client had published."""
        version = self.run(self.weights.publish())
        if client:
            client._versions.see(version)
        return version

    def stop(self):
        """As when its process ends under `rollfleet up`: the engines and the port stay."""
        self.run(self._running.aclose())

    def start(self):
        self.run(self._start())

    def restart(self):
        self.stop()
        time.sleep(0.05)
        self.start()

    @property
    def tokens(self):
        return sum(process.engine.tokens for process in self.cluster.running())

    async def _start(self):
        self._running = AsyncExitStack()
        fleet = simulated_fleet(self._spec, self.cluster, self.weights, stop_engines=False)
        self.fleet = await self._running.enter_async_context(fleet)
        runner = web.AppRunner(build_app(self.fleet, TOKEN, backlog=self.backlog), shutdown_timeout=0.1)
        await runner.setup()
        self._running.push_async_callback(runner.cleanup)
        await web.SockSite(runner, self._listener.dup()).start()
        await until(lambda: len(self.fleet.serving()) == self._spec.replicas, every=0.002)

    async def _stop(self):
        await self._running.aclose()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
