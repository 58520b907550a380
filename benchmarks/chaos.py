"""Kills, freezes, updates, drains, scaling and gateway restarts, at random, against real CPU engines under load.

    python -m benchmarks.chaos --minutes 10

It fails unless every prompt comes back once and whole, and every token's logprob is that of the version on its label.
The time is shared equally among the three `onWeightUpdate` modes.
"""

import argparse
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from rollfleet import InvalidRequestError, Prompt
from tests.support.architectures import build_model
from tests.support.fleets import engine_processes, running_fleet
from tests.support.models import tiny_checkpoint
from tests.support.reference import worst_error

MODES = {"recompute": 48, "keep": 0, "drain": 0}
FAULTS = {
    "kill_actor": 3,
    "kill_core": 3,
    "freeze_actor": 1,
    "freeze_core": 2,
    "drain": 2,
    "scale": 2,
    "kill_gateway": 2,
}
TOLERANCE = 0.1


def models_for(mode):
    """Under `keep`, a cache outlives its version, so only a change of the output layer has an exact reference."""
    models = [build_model("dense", seed) for seed in range(3)]
    if mode == "keep":
        for model in models[1:]:
            model.model.load_state_dict(models[0].model.state_dict())
    return models


class Chaos:
    def __init__(self, fleet, client, spec, seed):
        self.fleet, self.client, self.spec = fleet, client, spec
        self.mode = spec["rollout"]["onWeightUpdate"]
        self.random = random.Random(seed)
        self.choices = models_for(self.mode)
        self.models = {0: self.choices[0]}
        self.counts = Counter()
        self.over = threading.Event()

    def run(self, seconds):
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor() as threads:
            others = [threads.submit(self.make_trouble, deadline), threads.submit(self.publish)]
            try:
                groups = list(self.client.stream(self.prompts(deadline), max_in_flight=12))
            finally:
                self.over.set()
            for other in others:
                other.result()
        self.check(groups)

    def prompts(self, deadline):
        rng = random.Random(self.random.random())
        while time.monotonic() < deadline:
            sampling = {"n": rng.randint(1, 3), "max_tokens": rng.randint(1, 1000), "ignore_eos": True}
            sampling["seed"] = rng.choice([None, None, None, 1])
            self.counts["groups"] += 1
            ids = [rng.randrange(3, 512) for _ in range(rng.randint(1, 200))]
            yield Prompt(ids, metadata=(sampling, max(self.models.copy())), sampling=sampling)

    def publish(self):
        while not self.over.wait(1.5):
            expected = len(self.models)
            assert self.client.publish(self.choices[expected % 3]) == expected, "a version was lost or doubled"
            self.models[expected] = self.choices[expected % 3]

    def make_trouble(self, deadline):
        while not self.over.wait(self.random.uniform(4, 14)) and time.monotonic() < deadline:
            (fault,) = self.random.choices(list(FAULTS), list(FAULTS.values()))
            engines = [engine for engine in self.client.status().engines if engine.state == "ready"]
            # Its victim may have just gone by itself.
            with suppress(psutil.NoSuchProcess, InvalidRequestError, IndexError, ValueError):
                self.cause(fault, self.random.choice(engines))
                self.counts[fault] += 1

    def cause(self, fault, engine):
        if fault == "drain":
            self.client.drain(engine.name)
        elif fault == "scale":
            self.fleet.want({**self.spec, "replicas": self.random.randint(1, 3)})
        elif fault == "kill_gateway":
            self.fleet.gateway().kill()
        else:
            process = engine_processes(engine.pid)[fault.endswith("core")]
            process.send_signal(signal.SIGKILL if fault.startswith("kill") else signal.SIGSTOP)

    def check(self, groups):
        assert sorted(group.index for group in groups) == list(range(self.counts["groups"])), "lost or doubled"
        worst = 0
        for group in groups:
            sampling, published_before = group.metadata
            assert [len(sample.token_ids) for sample in group.samples] == [sampling["max_tokens"]] * sampling["n"]
            for sample in group.samples:
                assert [published_before, *sample.versions] == sorted([published_before, *sample.versions])
                assert self.mode != "drain" or len(set(sample.versions)) == 1
                worst = max(worst, worst_error(self.models, group.prompt_token_ids, sample))
                self.counts["tokens"] += len(sample.token_ids)
        print(
            f"{self.mode}: {len(self.models) - 1} versions, {dict(self.counts)}, worst logprob error {worst:.3f}",
            flush=True,
        )
        assert worst < TOLERANCE, "a token is mislabelled"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for mode in options.modes:
        with tempfile.TemporaryDirectory(prefix="chaos-") as name:
            spec = {"model": str(tiny_checkpoint(Path(name, "model"))), "replicas": 2, "device": "cpu"}
            spec["rollout"] = {"onWeightUpdate": mode, "tokensPerChunk": MODES[mode]}
            with running_fleet(name, spec, standby=True) as fleet, fleet.client(timeout=180) as client:
                try:
                    Chaos(fleet, client, spec, f"{options.seed}/{mode}").run(60 * options.minutes / len(options.modes))
                except BaseException:
                    print(fleet.log_tail())
                    raise
    print("Nothing was lost, doubled or mislabelled.")


if __name__ == "__main__":
    main()
