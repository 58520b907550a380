"""`make demo`: starts the fleet in fleet.yaml with `rollfleet up`, runs the GRPO example against it, and stops it."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import torch
import transformers
import typer
import yaml

from examples.demo.plot import Timeline, recording, save_plot
from examples.demo.tiny_model import save_tiny_model
from examples.grpo import train

START_SECONDS = 900
STOP_SECONDS = 60
TINY_SETTINGS = {"steps": 200, "prompts": 8, "group_size": 16, "max_tokens": 12, "learning_rate": 2e-3}


@contextmanager
def running_fleet(model: str, folder: Path) -> Iterator[Timeline]:
    manifest = yaml.safe_load(Path(__file__).with_name("fleet.yaml").read_text())
    manifest["spec"]["model"] = model
    (folder / "fleet.yaml").write_text(yaml.safe_dump(manifest))
    os.environ.update(ROLLFLEET_TOKEN=secrets.token_urlsafe(), ROLLFLEET_LOG_FORMAT="text")
    command = [Path(sys.executable).with_name("rollfleet"), "up", folder / "fleet.yaml", "--port", "0", "--no-standby"]
    with (folder / "fleet.log").open("w") as log:
        fleet = subprocess.Popen([*command, "--state-dir", folder / "state"], stdout=log, stderr=log)
    try:
        while not (url := folder / "state" / "url").exists():
            check_running(fleet, folder)
        os.environ["ROLLFLEET_URL"] = url.read_text().strip()
        with recording() as timeline:
            wait_for_engines(fleet, folder, timeline, manifest["spec"]["replicas"])
            yield timeline
    finally:
        print("Stopping the fleet.", flush=True)
        fleet.terminate()
        fleet.wait(STOP_SECONDS)


def wait_for_engines(fleet: subprocess.Popen[bytes], folder: Path, timeline: Timeline, count: int) -> None:
    shown, began = "", time.monotonic()
    while True:
        engines = timeline[-1][1].engines if timeline else []
        if (states := ", ".join(f"{engine.name} is {engine.state}" for engine in engines)) != shown:
            print(f"{time.monotonic() - began:4.0f}s  {(shown := states)}", flush=True)
        if sum(engine.state == "ready" for engine in engines) == count:
            return
        if any(engine.failures for engine in engines) or time.monotonic() > began + START_SECONDS:
            give_up(folder)
        check_running(fleet, folder)


def check_running(fleet: subprocess.Popen[bytes], folder: Path) -> None:
    time.sleep(0.1)
    if fleet.poll() is not None:
        give_up(folder)


def give_up(folder: Path) -> None:
    sys.exit(f"{(folder / 'fleet.log').read_text()}\nThe fleet did not start. Its log is above.")


def main(model: str = "", steps: int = 0, plot: Path = Path("demo.png")) -> None:
    """Trains MODEL, a hub id or a folder, or else a tiny untrained model, and draws the run in PLOT."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    transformers.logging.disable_progress_bar()
    settings = ({} if model else TINY_SETTINGS) | ({"steps": steps} if steps else {})
    with tempfile.TemporaryDirectory(prefix="rollfleet-demo-") as temporary:
        folder = Path(temporary)
        if not model:
            torch.set_num_threads(1)  # More threads only get in each other's way on a model this small.
            model = str(save_tiny_model(folder / "model"))
        print(f"Starting two engines for {model}.", flush=True)
        with running_fleet(model, folder) as timeline:
            rewards = train(model, **settings)
    span = max(1, len(rewards) // 5)
    print(
        f"Mean reward: {fmean(rewards[:span]):.2f} in the first {span} steps, {fmean(rewards[-span:]):.2f} in the last."
    )
    save_plot(plot, rewards, timeline)
    print(f"The reward and each engine's timeline are in {plot.absolute()}")


if __name__ == "__main__":
    typer.run(main)
