"""The GRPO example on an engine's own GPU. The two take turns: wake, sample, sleep, train, publish by CUDA IPC.

rollfleet up examples/colocated.yaml --state-dir state    # prints ROLLFLEET_URL and ROLLFLEET_TOKEN
. state/ray.env
python -m examples.colocated HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
from typing import Any

import ray
import typer

from examples.grpo import train
from rollfleet import Client
from rollfleet_runtime.colocate import engine_bundles


@ray.remote
def worker(access: dict[str, str], model: str, settings: dict[str, Any]) -> list[float]:
    os.environ.update(access)
    return train(model, take_turns=True, **settings)


def main(model: str, steps: int = 20, prompts: int = 8, group_size: int = 16, learning_rate: float = 2e-5) -> None:
    ray.init(os.environ["RAY_ADDRESS"], namespace="rollfleet")
    with Client() as fleet:
        # A trainer of several ranks would put a worker on each bundle.
        bundle = engine_bundles(fleet.status())[0]
    access = {name: os.environ[name] for name in ("ROLLFLEET_URL", "ROLLFLEET_TOKEN")}
    settings = {"steps": steps, "prompts": prompts, "group_size": group_size, "learning_rate": learning_rate}
    rewards = ray.get(worker.options(max_retries=0, **bundle).remote(access, model, settings))
    print("Rewards:", *(f"{reward:.2f}" for reward in rewards))


if __name__ == "__main__":
    typer.run(main)
