"""How long a killed, frozen or spinning engine keeps its samples, and whether heavy CPU load raises false alarms.

    python -m benchmarks.recovery

Two CPU engines run long samples. The clock stops when the gateway reports them all on the other engine.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.support.fleets import engine_processes, running_fleet
from tests.support.models import tiny_checkpoint

SAMPLES = 8
LONGEST = 32_768
HOG = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
FAULTS = {
    "actor killed": (0, signal.SIGKILL),
    "core killed": (1, signal.SIGKILL),
    "core frozen": (1, signal.SIGSTOP),
    "actor frozen": (0, signal.SIGSTOP),
    "core spinning": (1, signal.SIGUSR1),
}


def wait_for_standbys(fleet):
    return fleet.wait_until(lambda status: all(each.standby and each.state == "ready" for each in status.engines))


def time_replacement(fleet, client):
    """For a fleet of one engine."""
    status = wait_for_standbys(fleet)
    started = time.monotonic()
    os.kill(status.engines[0].pid, signal.SIGKILL)
    (sample,) = client.generate([[1]], max_tokens=1).samples
    assert sample.versions == [status.version]
    return time.monotonic() - started


def time_move(fleet, part, number):
    wait_for_standbys(fleet)
    with ThreadPoolExecutor() as threads, fleet.client() as client:
        threads.submit(client.generate, [[1]] * SAMPLES, max_tokens=LONGEST - 1, ignore_eos=True)
        victim = fleet.wait_until(lambda status: all(engine.samples for engine in status.engines)).engines[0]
        time.sleep(1.5)
        process = engine_processes(victim.pid)[part]
        started = time.monotonic()
        process.send_signal(number)
        fleet.wait_until(lambda status: status.engines[1].samples == SAMPLES)
        moved = time.monotonic() - started
    if number == signal.SIGUSR1:
        process.kill()
    fleet.wait_until(lambda status: status.engines[0].restarts > victim.restarts)
    return moved


def count_false_alarms(fleet, hogs, seconds, prompt_tokens):
    """Long prefills, on cores that `hogs` busy processes also want."""
    before = sum(engine.restarts for engine in wait_for_standbys(fleet).engines)
    logged = len(fleet.logged())
    with ExitStack() as stack:
        for _ in range(hogs):
            # Linux shares the cores among sessions first, so hogs in one session would count as one.
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", HOG], start_new_session=True))
            stack.callback(hog.kill)
        client, started, slowest = stack.enter_context(fleet.client()), time.monotonic(), 0
        while time.monotonic() - started < seconds:
            asked = time.monotonic()
            client.generate([list(os.urandom(prompt_tokens)) for _ in range(2)], max_tokens=2)
            slowest = max(slowest, time.monotonic() - asked)
        lasted = time.monotonic() - started
    alarms = sum(engine.restarts for engine in fleet.wait_ready().engines) - before
    stalls = sum("has stalled" in record["message"] for record in fleet.logged()[logged:])
    print(f"{hogs} busy processes for {lasted:.0f} s, prefills of up to {slowest:.0f} s: {alarms} false alarms")
    print(f"Steps slow enough to count as stalls: {stalls}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--hogs", type=int, default=16 * os.cpu_count())
    parser.add_argument("--load-seconds", type=float, default=40)
    parser.add_argument("--prompt-tokens", type=int, default=8192, help="of each prefill under load")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="recovery-") as name:
        model = tiny_checkpoint(Path(name, "model"), max_position_embeddings=LONGEST)
        arguments = {"worker_extension_cls": "benchmarks.spinning.Spins"}
        spec = {"model": model, "replicas": 2, "device": "cpu", "engineArgs": arguments}
        with running_fleet(name, spec, standby=True) as fleet:
            for title in options.faults:
                times = [time_move(fleet, *FAULTS[title]) for _ in range(options.repeats)]
                print(f"{title}: samples elsewhere in {median(times):.2f} s, at most {max(times):.2f} s", flush=True)
            if options.hogs:
                count_false_alarms(fleet, options.hogs, options.load_seconds, options.prompt_tokens)


if __name__ == "__main__":
    main()
