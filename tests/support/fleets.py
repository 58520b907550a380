"""A real fleet, run by `rollfleet up` as a user would run it."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from rollfleet import Client, UnavailableError
from rollfleet.transport import Transport
from rollfleet.wire.status import OPERATOR_HEADER

START_S = 400
ROLLFLEET = [sys.executable, "-m", "rollfleet.cli"]


class RunningFleet:
    def __init__(self, process, state_dir, log, token):
        self.process = process
        self.state_dir = state_dir
        self.log = log
        self.token = token
        self._wait(lambda: (state_dir / "url").exists(), START_S, "no URL was written")
        self.url = (state_dir / "url").read_text().strip()
        self.watcher = self.client(timeout=10)

    def client(self, **options):
        return Client(self.url, token=self.token, **options)

    def status(self):
        return self.watcher.status()

    def wait_until(self, holds, timeout=START_S):
        """Returns the first status for which `holds` is true."""

        def look():
            with suppress(UnavailableError):
                status = self.status()
                return status if holds(status) else None

        return self._wait(look, timeout, "the fleet did not get there")

    def wait_ready(self, timeout=START_S):
        """Until every engine of every pool is ready."""

        def all_ready(status):
            assert all(engine.failures < 2 for engine in status.engines), f"{status}\n{self.log_tail()}"
            return all(pool.ready == pool.replicas for pool in status.pools)

        return self.wait_until(all_ready, timeout)

    def want(self, spec):
        """Change the pools, as the operator would."""
        proof = {OPERATOR_HEADER: (self.state_dir / "operator-token").read_text().strip()}

        async def put():
            async with transport.stream(
                "PUT", "/v1/fleet", data=json.dumps({"spec": spec}, default=str), headers=proof
            ):
                pass

        with closing(Transport(self.url, self.token)) as transport:
            transport.run(put())

    def command(self, *arguments, **options):
        """Runs `rollfleet` against this fleet."""
        env = os.environ | {"ROLLFLEET_URL": self.url, "ROLLFLEET_TOKEN": self.token}
        return subprocess.run([*ROLLFLEET, *map(str, arguments)], env=env, capture_output=True, text=True, **options)

    def logged(self):
        """Each whole line of its log after the first, which tells a shell of its URL."""
        return [json.loads(line) for line in self.log.read_text().split("\n")[1:-1]]

    def gateway(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if "rollfleet_runtime.gateway" in child.cmdline())

    def stop_with(self, number):
        """Signals `rollfleet up`. Gives its exit code, and the processes and Ray's folder if any of them remain."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        ray_home = next(Path(each.environ()["HOME"]) for each in family if each.name() == "raylet")
        self.process.send_signal(number)
        code = self.process.wait(60)
        deadline = time.monotonic() + 30
        while (left := [*filter(_lives, family), *filter(Path.exists, [ray_home])]) and time.monotonic() < deadline:
            time.sleep(0.1)
        return code, left

    def log_tail(self):
        return self.log.read_text(errors="replace")[-6000:]

    def _wait(self, look, timeout, complaint):
        deadline = time.monotonic() + timeout
        while not (found := look()):
            assert self.process.poll() is None, f"rollfleet up has ended:\n{self.log_tail()}"
            assert time.monotonic() < deadline, f"{complaint} in {timeout} s:\n{self.log_tail()}"
            time.sleep(0.05)
        return found


@contextmanager
def running_fleet(folder, spec, standby=False, wait=True, env=None):
    """Runs `spec` with its state in `folder`. A second run in the same folder resumes the first one's weights."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    manifest = {"apiVersion": "rollfleet.dev/v1alpha1", "kind": "RolloutCluster", "metadata": {"name": "test"}}
    (folder / "fleet.json").write_text(json.dumps({**manifest, "spec": spec}, default=str))
    state_dir, log, token = folder / "state", folder / "fleet.log", secrets.token_hex(16)
    (state_dir / "url").unlink(missing_ok=True)
    command = [*ROLLFLEET, "up", folder / "fleet.json", "--port=0", "--state-dir", state_dir]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--standby" if standby else "--no-standby"],
            env={**os.environ, "ROLLFLEET_TOKEN": token, **(env or {})},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        fleet = RunningFleet(process, state_dir, log, token)
        with fleet.watcher:
            if wait:
                fleet.wait_ready()
            yield fleet
    finally:
        process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()


def _lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def engine_processes(pid):
    """The actor, vLLM's core, and the ranks that have processes of their own."""
    actor = psutil.Process(pid)
    (core,) = [forked for fork_server in actor.children() for forked in fork_server.children()]
    return actor, core, core.children()
