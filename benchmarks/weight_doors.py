"""Seconds for every way that weights enter or leave a real fleet, beside saving and loading a checkpoint.

    python -m benchmarks.weight_doors --size 0.6B

A publish is timed from the call until the version is served, with 1% changed since that trainer's last one.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
import typer
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from benchmarks.models import ENGINE_ARGS, change, random_model
from rollfleet import Client
from rollfleet_runtime.weights.history import LONGEST_CHAIN
from tests.support import trainer_ranks
from tests.support.fleets import running_fleet

SHARE = 0.01


@contextmanager
def timed(title):
    started = time.perf_counter()
    yield
    print(f"  {title:52} {time.perf_counter() - started:7.2f}", flush=True)


def checkpoint(model, folder):
    with timed("save_pretrained, synced to disk"):
        model.save_pretrained(folder)
        for file in folder.iterdir():
            with file.open("rb") as opened:
                os.fsync(opened)
    with timed("from_pretrained, read into memory"):
        for tensor in AutoModelForCausalLM.from_pretrained(folder).parameters():
            tensor.clone()


def sources(fleet, model, folder):
    def door(title, make_source, **options):
        with fleet.client() as client:
            client.publish(make_source(), **options)
            change(model.parameters(), SHARE)
            source = make_source()
            with timed(f"publish {title}"):
                client.publish(source, **options)

    door("a module", lambda: model)
    door("a state dict", model.state_dict)
    door("an iterator", model.named_parameters)
    door("on the same host", lambda: model, same_host=True)
    door("float32 masters", lambda: {name: tensor.float() for name, tensor in model.named_parameters()})
    door("a folder", lambda: model.save_pretrained(folder) or folder)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
    door("a PEFT model, merged", lambda: adapted)
    adapted.unload()


def publish_from_a_rank(wrapper, folder, url, token):
    disable_progress_bar()
    model = trainer_ranks.WRAPPERS[wrapper](AutoModelForCausalLM.from_pretrained(folder))
    with Client(url, token=token) as client:
        client.publish(model)
        torch.manual_seed(0)
        change((p.to_local() if isinstance(p, DTensor) else p.data for p in model.parameters()), SHARE)
        torch.distributed.barrier()
        started = time.perf_counter()
        client.publish(model)
        return time.perf_counter() - started


def ranks(fleet, folder, scratch):
    with trainer_ranks.Ranks(scratch) as trainer:
        for wrapper in ("ddp", "fsdp1", "fsdp2"):
            seconds = trainer.run(publish_from_a_rank, wrapper, folder, fleet.url, fleet.token)[0]
            if isinstance(seconds, Exception):
                raise seconds
            print(f"  {f'publish {wrapper.upper()}, two ranks':52} {seconds:7.2f}", flush=True)


def catch_up(fleet, model, deltas):
    with fleet.client() as client:
        for _ in range(deltas):
            change(model.parameters(), SHARE)
            client.publish(model)
        client.drain("policy-0")
    fleet.wait_until(lambda status: status.engines and status.engines[0].state in ("syncing", "ready"))
    with timed(f"a new engine catches up by {deltas} deltas"):
        fleet.wait_ready()


def commands(fleet, folder, scratch):
    def run(title, *arguments):
        command = [sys.executable, "-m", "rollfleet.cli", *map(str, arguments), "--url", fleet.url]
        with timed(title):
            subprocess.run(command, env=os.environ | {"ROLLFLEET_TOKEN": fleet.token}, check=True, capture_output=True)

    run("rollfleet export", "export", fleet.status().version, scratch / "export")
    run("rollfleet rollback", "rollback", 1)
    run("rollfleet publish, which has no snapshot", "publish", folder)


def main(size: str = "0.6B", deltas: int = LONGEST_CHAIN // 2, cases: str = "store,sources,ranks") -> None:
    disable_progress_bar()
    model = random_model(size)
    print(f"{size}: {sum(tensor.nbytes for tensor in model.parameters()) / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as name:
        scratch, folder = Path(name), Path(name, "model")
        checkpoint(model, folder)
        arguments = ENGINE_ARGS | {"max_model_len": 256, "kv_cache_memory_bytes": 1 << 28}
        with running_fleet(scratch / "fleet", {"model": folder, "engineArgs": arguments}, standby=True) as fleet:
            if "store" in cases:
                catch_up(fleet, model, deltas)
                commands(fleet, folder, scratch)
            if "sources" in cases:
                sources(fleet, model, scratch / "saved")
            if "ranks" in cases:
                ranks(fleet, folder, scratch)


if __name__ == "__main__":
    typer.run(main)
