"""Each command from its launch to its exit."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import yaml

from benchmarks.doors.timing import heading, row
from benchmarks.modelless_fleet import TOKEN

ROLLFLEET = Path(sys.executable).with_name("rollfleet")
EXAMPLE = Path(__file__).parents[2] / "examples/rollout.yaml"
ONCE = [SimpleNamespace(name="")]


def manifests(folder, name, fleets, pools):
    example = yaml.safe_load(EXAMPLE.read_text())
    spec = example["spec"] | {"auxiliary": [{"name": f"pool-{at}", "model": "a/judge"} for at in range(pools)]}
    documents = ({**example, "metadata": {"name": f"fleet-{at}"}, "spec": spec} for at in range(fleets))
    (path := Path(folder, f"{fleets}-{pools}.yaml")).write_text(yaml.safe_dump_all(documents))
    return SimpleNamespace(name=name, path=path)


def run(url):
    def launch(*command):
        environment = os.environ | {"ROLLFLEET_URL": url, "ROLLFLEET_TOKEN": TOKEN, "PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)

    heading("Commands", ONCE)
    for code in ("pass", "import typer", "import aiohttp", "from openai import OpenAI", "from rollfleet import Client"):
        row(f'python -c "{code}"', lambda _, code=code: launch(sys.executable, "-c", code), ONCE)
    for argument in ("--help", "status"):
        row(f"rollfleet {argument}", lambda _, argument=argument: launch(ROLLFLEET, argument), ONCE)
    with tempfile.TemporaryDirectory(prefix="doors-") as folder:
        files = [manifests(folder, "one fleet", 1, 1), manifests(folder, "10 fleets of 8 pools", 10, 7)]
        heading("Manifests", files)
        for command in ("validate", "render"):
            row(f"rollfleet {command}", lambda file, command=command: launch(ROLLFLEET, command, file.path), files)
