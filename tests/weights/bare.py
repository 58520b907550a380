"""The real weight service, routes and publisher, with engines that hold weights but run no model."""

import asyncio
import socket
import time
from contextlib import contextmanager
from functools import partial

import msgspec
import torch
from aiohttp import web

from rollfleet import WeightsError
from rollfleet.manifest import RolloutClusterSpec
from rollfleet.transport import Transport
from rollfleet.weights.publisher import Publisher
from rollfleet.weights.regions import Region, as_words
from rollfleet.weights.sources.folder import checkpoint_tensors, read_checkpoint
from rollfleet.wire.weights import Catalog, TensorSpec
from rollfleet_runtime.engine.weights.fetching import fetch
from rollfleet_runtime.gateway.middleware import errors_as_json, require_token
from rollfleet_runtime.gateway.weight_routes import weight_routes
from rollfleet_runtime.weights.proof import prove
from rollfleet_runtime.weights.records import MANIFEST, Manifest
from rollfleet_runtime.weights.replica import Replica
from rollfleet_runtime.weights.service import WeightService
from rollfleet_runtime.weights.staging_area import StagingArea
from rollfleet_runtime.weights.targets import Description, Holding

TOKEN = "token"


class BareEngine:
    """Set `before[method]` to a coroutine function to delay or fail that call."""

    def __init__(self, folder, name="engine"):
        self.name, self.version, self.update_path = name, 0, None
        self.tensors = {name: tensor.clone() for name, tensor in sorted(read_checkpoint(checkpoint_tensors(folder)))}
        specs = [TensorSpec(name, tuple(t.shape), str(t.dtype)[6:]) for name, t in self.tensors.items()]
        self.catalog = Catalog(tensors=specs, config=msgspec.json.decode((folder / "config.json").read_bytes()))
        regions = [Region.flat(at, 0, as_words(t.view(-1))) for at, t in enumerate(self.tensors.values())]
        self.replica = Replica(self.catalog, regions, StagingArea(torch.device("cpu")), threads=2)
        self.held, self.failure, self.before, self.steps, self.staged = False, None, {}, 0, {}

    def holds(self, tensors):
        wanted = {name: tensor.to(self.tensors[name].dtype) for name, tensor in tensors.items()}
        return all(torch.equal(tensor, wanted[name]) for name, tensor in self.tensors.items())

    async def call_weights(self, method, *args):
        if method in self.before:
            await self.before[method]()
        return await asyncio.to_thread(getattr(self, method), *args)

    async def begin_update(self):
        self.held = True

    def end_update(self):
        self.held = False

    def fail(self, reason):
        self.failure = reason

    def describe(self):
        return Description(self.catalog, None)

    def adopt(self, catalog, url, token):
        self.fetch = partial(fetch, url, token)
        return Holding(self.version, self.replica.measure(), "patch")

    def stage(self, upload):
        if upload not in self.staged:
            manifest = msgspec.json.decode(self.fetch(upload, MANIFEST), type=Manifest)
            try:
                staged = self.replica.stage(manifest.blocks, partial(self.fetch, upload))
                prove(self.catalog, zip(self.replica.shards, staged.digests, strict=True), manifest.digests)
            except WeightsError as refusal:
                return str(refusal)
            self.staged[upload] = staged
        return None

    def discard(self, upload):
        self.staged.pop(upload, None)

    def commit(self, upload, version):
        self.replica.commit(self.staged.pop(upload))
        self.steps += 1

    def replay(self, uploads, version):
        for upload in uploads:
            assert self.stage(upload) is None
            self.commit(upload, version)


class BareFleet:
    def __init__(self, model, state_dir, **spec):
        self.model, self.state_dir, self.engines = model, state_dir, []
        self._spec = RolloutClusterSpec(model=str(model), **spec)
        self._loop = Transport(token=TOKEN)
        self._clients = []
        self.run = self._loop.run

    async def start(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = lambda: [engine for engine in self.engines if not engine.failure]  # noqa: E731
        try:
            self.service = await WeightService.open(self._spec, self.state_dir, self.url, TOKEN, serving)
        except BaseException:
            listener.close()
            raise
        app = web.Application(middlewares=[errors_as_json, require_token(TOKEN)])
        app.add_routes(weight_routes(self.service))
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()

    def call(self, function):
        self._loop.loop.call_soon_threadsafe(function)

    def wait_until(self, holds, timeout=60):
        deadline = time.monotonic() + timeout
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def add_engine(self, engine=None):
        engine = engine or BareEngine(self.model, f"engine-{len(self.engines)}")
        self.run(self.service.admit(engine, lambda: self.engines.append(engine)))
        return engine

    def transport(self):
        self._clients.append(Transport(self.url, TOKEN, timeout=60))
        return self._clients[-1]

    def trainer(self):
        """A `publish` with a snapshot of its own."""
        publisher = Publisher(self.transport())
        self._clients.append(publisher)
        return lambda weights, **options: publisher.publish(weights, **options).result()

    def stop(self):
        for client in reversed(self._clients):
            client.close()
        self.run(self.service.close())
        self.run(self._runner.cleanup())


@contextmanager
def bare_fleet(model, state_dir, engines=1, **spec):
    fleet = BareFleet(model, state_dir, **spec)
    try:
        fleet.run(fleet.start())
        try:
            for _ in range(engines):
                fleet.add_engine()
            yield fleet
        finally:
            fleet.stop()
    finally:
        fleet._loop.close()
