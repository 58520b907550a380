"""`make demo`: starts the fleet in fleet.yaml with `rollfleet up`, runs the GRPO example against it, and stops it."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean

import torch
import transformers
import typer
import yaml

from examples.demo.tiny_model import save_tiny_model
from examples.grpo import train
from rollfleet import Client, RollfleetError

START_SECONDS = 900
STOP_SECONDS = 60
TINY_SETTINGS = {"steps": 200, "prompts": 8, "group_size": 16, "max_tokens": 12, "learning_rate": 2e-3}


@contextmanager
def running_fleet(model: str, folder: Path) -> Iterator[None]:
    manifest = yaml.safe_load(Path(__file__).with_name("fleet.yaml").read_text())
    manifest["spec"]["model"] = model
    (folder / "fleet.yaml").write_text(yaml.safe_dump(manifest))
    os.environ["ROLLFLEET_TOKEN"] = secrets.token_urlsafe()
    command = [Path(sys.executable).with_name("rollfleet"), "up", folder / "fleet.yaml", "--port", "0", "--no-standby"]
    with (folder / "fleet.log").open("w") as log:
        fleet = subprocess.Popen([*command, "--state-dir", folder / "state"], stdout=log, stderr=log)
    try:
        wait_for_engines(fleet, folder, manifest["spec"]["replicas"])
        yield
    finally:
        print("Stopping the fleet.", flush=True)
        fleet.terminate()
        fleet.wait(STOP_SECONDS)


def wait_for_engines(fleet: subprocess.Popen[bytes], folder: Path, count: int) -> None:
    shown, began = None, time.monotonic()
    while fleet.poll() is None and time.monotonic() < began + START_SECONDS:
        with suppress(FileNotFoundError, RollfleetError):  # It is not listening yet.
            os.environ["ROLLFLEET_URL"] = (folder / "state" / "url").read_text().strip()
            with Client(timeout=5) as client:
                engines = client.status().engines
            if (states := ", ".join(f"{engine.name} is {engine.state}" for engine in engines)) != shown and engines:
                print(f"{time.monotonic() - began:4.0f}s  {(shown := states)}", flush=True)
            if sum(engine.state == "ready" for engine in engines) == count:
                return
            if any(engine.failures for engine in engines):
                break
        time.sleep(0.5)
    sys.exit(f"{(folder / 'fleet.log').read_text()}\nThe fleet did not start. Its log is above.")


def main(model: str = "", steps: int = 0) -> None:
    """Trains MODEL, a hub id or a folder, or else a tiny untrained model."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    transformers.logging.disable_progress_bar()
    settings = ({} if model else TINY_SETTINGS) | ({"steps": steps} if steps else {})
    with tempfile.TemporaryDirectory(prefix="rollfleet-demo-") as temporary:
        folder = Path(temporary)
        if not model:
            torch.set_num_threads(1)  # More threads only get in each other's way on a model this small.
            model = str(save_tiny_model(folder / "model"))
        print(f"Starting two engines for {model}.", flush=True)
        with running_fleet(model, folder):
            rewards = train(model, **settings)
    span = max(1, len(rewards) // 5)
    print(
        f"Mean reward: {fmean(rewards[:span]):.2f} in the first {span} steps, {fmean(rewards[-span:]):.2f} in the last."
    )


if __name__ == "__main__":
    typer.run(main)
