"""Eight real CPU engines, started at once on one host, and how samples are routed among them.

    python -m benchmarks.many_engines

Each engine takes about 2 GB of memory.
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rollfleet import Prompt
from rollfleet.wire.limits import MAX_QUEUED_SAMPLES
from tests.support.fleets import running_fleet
from tests.support.models import tiny_checkpoint

LONGEST = 8192
TURNS, TURN_TOKENS = 4, 256
HEARTBEATS_S = 2.5


def connect(fleet):
    return httpx.Client(base_url=fleet.url, auth=("", fleet.token), trust_env=False, timeout=60)


def prompt_counts(fleet):
    """Prompt tokens found in a cache, and in all."""
    time.sleep(HEARTBEATS_S)
    with connect(fleet) as http:
        families = {each.name: each.samples for each in text_string_to_metric_families(http.get("/metrics").text)}
    names = ("rollfleet_cached_prompt_tokens", "rollfleet_prompt_tokens")
    return [sum(sample.value for sample in families[name]) for name in names]


def cache_hits(fleet, client, conversations, as_sessions):
    """Each turn adds tokens to every conversation, and sends them in a new order."""
    rng, before = random.Random(as_sessions), prompt_counts(fleet)
    histories = {f"talk-{index}": [] for index in range(conversations)}
    for _ in range(TURNS):
        for ids in histories.values():
            ids += rng.choices(range(3, 500), k=TURN_TOKENS)
        order = rng.sample(list(histories), conversations)
        client.generate(
            [Prompt(histories[name], session=name if as_sessions else None) for name in order], max_tokens=4
        )
    cached, total = (after - earlier for after, earlier in zip(prompt_counts(fleet), before, strict=True))
    return cached / total


def time_spreading(fleet, engines):
    """A group for each engine, of which only the first is long. Gives the loads before and after, and the time."""
    with ThreadPoolExecutor() as threads, fleet.client() as client:
        prompts = [Prompt([5], sampling={"max_tokens": 50 if index else LONGEST - 1}) for index in range(engines)]
        threads.submit(client.generate, prompts, n=2 * engines, ignore_eos=True)
        before = loads(fleet.wait_until(lambda status: sum(loads(status))))
        fleet.wait_until(lambda status: sum(loads(status)) <= 2 * engines)
        started = time.monotonic()
        after = loads(fleet.wait_until(lambda status: sum(loads(status)) == 2 * engines and all(loads(status)), 60))
        return before, after, time.monotonic() - started


def loads(status):
    return [engine.samples for engine in status.engines]


def show_back_pressure(fleet, client, group=1000):
    def held(status):
        return status.pools[0].waiting + sum(loads(status))

    offered = 2 * MAX_QUEUED_SAMPLES
    with ThreadPoolExecutor() as threads, connect(fleet) as http:
        with fleet.client() as flooding:
            threads.submit(flooding.generate, [[5]] * (offered // group), n=group, ignore_eos=True)
            fleet.wait_until(lambda status: held(status) >= MAX_QUEUED_SAMPLES - group)
            late = threads.submit(client.generate, [[5]], max_tokens=1)
            time.sleep(3)
            print(f"Offered {offered:,} samples, the gateway holds {held(fleet.status()):,}")
            refusal = http.post("/v1/generate", json={"prompts": [[5]]})
            print(f"Plain HTTP gets {refusal.status_code}, and Retry-After {refusal.headers['Retry-After']}")
            assert not late.done()
        started = time.monotonic()
        late.result()
        print(f"Another client waits, and is served {time.monotonic() - started:.1f} s after the first has left")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engines", type=int, default=8)
    engines = parser.parse_args().engines
    with tempfile.TemporaryDirectory(prefix="many-engines-") as name:
        model = tiny_checkpoint(Path(name, "model"), max_position_embeddings=LONGEST)
        spec = {"model": model, "replicas": engines, "device": "cpu", "engineArgs": {"max_num_seqs": 32}}
        started = time.monotonic()
        with running_fleet(name, spec) as fleet, fleet.client() as client:
            print(f"{engines} engines are ready after {time.monotonic() - started:.0f} s", flush=True)
            hits = [cache_hits(fleet, client, 4 * engines, as_sessions) for as_sessions in (True, False)]
            most = (TURNS - 1) / (TURNS + 1)
            print(f"Prompt tokens from the cache: {hits[0]:.0%} in sessions, {hits[1]:.0%} without; at most {most:.0%}")
            before, after, seconds = time_spreading(fleet, engines)
            print(f"One long group among {before}: {after}, {seconds:.1f} s after the others ended", flush=True)
            show_back_pressure(fleet, client)
            print(f"Restarts: {[engine.restarts for engine in fleet.status().engines]}")


if __name__ == "__main__":
    main()
