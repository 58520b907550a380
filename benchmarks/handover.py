"""What a publish costs the trainer's process, when it uploads and when it hands over on the same host.

python -m benchmarks.handover --size 0.6B
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
import typer

from benchmarks.models import DEVICE, ENGINE_ARGS, change, random_model
from tests.support.fleets import running_fleet


def held_bytes() -> int:
    return torch.cuda.memory_allocated() if DEVICE == "cuda" else psutil.Process().memory_info().rss


def main(size: str = "0.6B", share: float = 0.01, repeats: int = 5) -> None:
    model = random_model(size)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(Path(folder, "model"))
        arguments = ENGINE_ARGS | {"max_model_len": 256, "kv_cache_memory_bytes": 1 << 28}
        arguments |= {"gpu_memory_utilization": 0.3} if DEVICE == "cuda" else {}
        spec = {"model": Path(folder, "model"), "engineArgs": arguments}
        with running_fleet(folder, spec) as fleet:
            print(f"{size} on {DEVICE}, {share:.1%} changed, medians of {repeats}")
            for same_host in (True, False):
                before, runs = held_bytes(), []
                with fleet.client() as client:
                    client.publish(model, same_host=same_host)
                    for _ in range(repeats):
                        change(model.parameters(), share)
                        began, cpu = time.perf_counter(), time.process_time()
                        pending = client.publish(model, wait=False, same_host=same_host)
                        blocked = time.perf_counter() - began
                        pending.result()
                        runs.append((blocked, time.perf_counter() - began, time.process_time() - cpu))
                    held = (held_bytes() - before) / 2**20
                blocked, served, cpu = (1000 * median(column) for column in zip(*runs, strict=True))
                print(
                    f"{'hand-over' if same_host else 'upload':9}  blocked {blocked:5.0f} ms  served {served:5.0f} ms  "
                    f"trainer's CPU {cpu:5.0f} ms  trainer holds {held:5.0f} MiB more",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
