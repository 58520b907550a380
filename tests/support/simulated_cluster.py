"""Machines, processes and a weight store in memory, under the real fleet, router and update logic."""

import asyncio
from contextlib import asynccontextmanager
from itertools import count

from rollfleet.manifest import RolloutClusterSpec
from rollfleet_runtime.fleet.cluster import EngineLostError, Node
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.fleet.roster import Roster
from rollfleet_runtime.link.settings import EngineInfo
from rollfleet_runtime.metrics.meters import Meters
from rollfleet_runtime.weights.followers import Followers
from rollfleet_runtime.weights.history import History
from tests.support.simulated_engine import LIMITS, SimulatedEngine


class Pipe:
    """One end of a connection. Messages arrive in order, after the cluster's latency."""

    def __init__(self, delay):
        self.peer = None
        self._delay = delay
        self._inbox = asyncio.Queue()
        self._unsent = []
        self.silent = False

    def send(self, message):
        if not self._unsent:
            asyncio.get_running_loop().call_later(self._delay(), self._flush)
        self._unsent.append(message)

    async def frames(self):
        while (frame := await self._inbox.get()) is not None:
            yield frame

    def close(self):
        for end in (self, self.peer):
            end.silent = True
            end._inbox.put_nowait(None)

    def _flush(self):
        frame, self._unsent = self._unsent, []
        if not self.silent:
            self.peer._inbox.put_nowait(frame)


class SimulatedProcess:
    def __init__(self, cluster, place):
        self.place = place
        self.pid = next(cluster.pids)
        self.engine = None
        self.frozen = False
        self.fails_to_commit = False
        self._cluster = cluster
        self._pipe = None

    @property
    def alive(self):
        return self in self._cluster.processes

    def freeze(self):
        self.frozen = True
        if self.engine:
            self.engine.freeze()
        if self._pipe:
            self._pipe.silent = True

    def die(self):
        self.freeze()
        self._cluster.processes.pop(self, None)
        if self._pipe:
            self._pipe.close()

    async def warm(self):
        await self._work(self._cluster.start_s)

    async def start(self, settings):
        if self.engine is None:
            await self._work(self._cluster.start_s)
            self._cluster.starts.append(asyncio.get_running_loop().time())
            if "bad" in settings.engine_args:
                raise EngineLostError("unknown engine argument: bad")
            self.engine = SimulatedEngine(self._cluster.max_num_seqs, self._cluster.step_s)
        seqs = self.engine.max_num_seqs
        return EngineInfo(address="", port=0, secret=b"", pid=self.pid, max_num_seqs=seqs, limits=LIMITS)

    async def connect(self, _):
        ours, self._pipe = Pipe(self._cluster.latency), Pipe(self._cluster.latency)
        ours.peer, self._pipe.peer = self._pipe, ours
        self.engine.serve(self._pipe)
        return ours

    async def call(self, method, *args):
        await self._work(self._cluster.latency())
        if method == "render":
            return await self.engine.render(*args)
        await self._work(self._cluster.update_s())
        if args[0] == "commit" and self.fails_to_commit:
            raise EngineLostError("the digest is wrong")
        if args[0] in ("commit", "replay"):
            self.engine.version = args[2]
        await self._work(self._cluster.latency())
        return self.engine.version if args[0] == "adopt" else None

    async def watch_followers(self):
        return

    async def kill(self, _helper=None):
        self.die()

    async def _work(self, seconds):
        await asyncio.sleep(seconds)
        if not self.alive:
            raise EngineLostError("its process ended")
        if self.frozen and self.engine:
            await asyncio.Future()


class SimulatedCluster:
    def __init__(self, max_num_seqs=8, step_s=0.001, start_s=0.0, latency=lambda: 0, update_s=lambda: 0):
        self.max_num_seqs, self.step_s, self.start_s = max_num_seqs, step_s, start_s
        self.latency, self.update_s = latency, update_s
        self.alive_nodes = [Node(id="node", address="127.0.0.1", cpus=8)]
        self.reserved = {}
        self.processes = {}
        self.starts = []
        self.pids = count(1)

    def running(self):
        return [process for process in self.processes if process.engine]

    async def nodes(self):
        return list(self.alive_nodes)

    async def places(self):
        return list(self.reserved.values())

    async def reserve(self, place):
        self.reserved[place.name] = place
        return [process for process in self.processes if process.place.name == place.name]

    async def launch(self, place):
        process = SimulatedProcess(self, place)
        self.processes[process] = None
        return process

    async def release(self, place):
        for process in await self.reserve(place):
            process.die()
        del self.reserved[place.name]


class SimulatedWeights:
    revision = None
    loaded = True

    def __init__(self):
        self.history = History(keep=10_000)

    def attach(self, roster):
        self.followers = Followers(self.history)
        self._roster = roster

    @property
    def version(self):
        return self.history.latest

    async def admit(self, target, on_current):
        target.version = await target.call_weights("adopt")
        await self.followers.admit(target, on_current)

    async def publish(self):
        entry = self.history.next_entry(f"upload-{self.version + 1}", size=1)
        self.history.add(entry)
        await self.followers.announce(self._roster.serving())
        return entry.version


def spec_of(**fields):
    return RolloutClusterSpec.model_validate({"model": "simulated", **fields})


@asynccontextmanager
async def simulated_fleet(spec, cluster, weights=None, standby=False, stop_engines=True):
    weights = weights or SimulatedWeights()
    weights.attach(roster := Roster())
    fleet = Fleet(spec, cluster, roster, weights, Meters(), standby)
    await fleet.adopt()
    running = asyncio.create_task(fleet.run())
    try:
        yield fleet
        if running.done():
            running.result()
    finally:
        running.cancel()
        await fleet.close(stop_engines)
        await weights.followers.close()


async def until(holds, timeout=600, every=0.05):
    async with asyncio.timeout(timeout):
        while not holds():
            await asyncio.sleep(every)
