"""Runs the work that needs a whole model, and so torch, in a process apart from the gateway."""

import asyncio
import shutil
import sys
from asyncio.subprocess import PIPE
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from pathlib import Path

import msgspec

from rollfleet.errors import StoreError, WeightsError
from rollfleet.wire.weights import new_upload_name
from rollfleet_runtime.weights.followers import deadline_for
from rollfleet_runtime.weights.records import Entry

REFUSED = 3
_CHUNK = 1 << 20


class Verify(msgspec.Struct, tag=True):
    """Applies one more upload, and refuses it unless it gives its digests."""

    upload: str
    whole: bool


class Rewrite(msgspec.Struct, tag=True):
    """Writes tensors whole, as a new upload. With `unless`, it leaves out those that have these digests."""

    upload: str
    unless: list[int] | None = None


class Export(msgspec.Struct, tag=True):
    """Writes a checkpoint to stdout, as a tar archive."""


Task = Verify | Rewrite | Export


class Job(msgspec.Struct):
    """Rebuilds the version that `steps` lead to from version 0, then does its task."""

    store: str
    scratch: str
    steps: list[Entry]
    task: Task


class Jobs:
    def __init__(self, store: str, scratch: Path) -> None:
        self._store = store
        self._scratch = scratch
        # Each takes scratch space and memory. Publishing has its own order, and snapshots are made one by one.
        self._exporting = asyncio.Lock()
        shutil.rmtree(scratch, ignore_errors=True)

    async def run(self, steps: list[Entry], task: Verify | Rewrite, model_bytes: int) -> None:
        async with aclosing(self.output(steps, task, model_bytes)) as output:
            async for _ in output:
                pass

    async def output(self, steps: list[Entry], task: Task, model_bytes: int) -> AsyncGenerator[bytes]:
        patience = deadline_for(2 * model_bytes + sum(step.size for step in steps))
        async with self._exporting if isinstance(task, Export) else nullcontext():
            # Removed here, since a process that is killed cleans nothing up.
            scratch = self._scratch / new_upload_name()
            try:
                async with aclosing(_output(Job(self._store, str(scratch), steps, task), patience)) as output:
                    async for chunk in output:
                        yield chunk
            finally:
                shutil.rmtree(scratch, ignore_errors=True)


async def _output(job: Job, patience: float) -> AsyncGenerator[bytes]:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "rollfleet_runtime.weights.job", limit=_CHUNK, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    assert process.stdin and process.stdout and process.stderr
    errors = asyncio.create_task(process.stderr.read())
    try:
        process.stdin.write(msgspec.json.encode(job))
        process.stdin.close()
        while chunk := await asyncio.wait_for(process.stdout.read(_CHUNK), patience):
            yield chunk
        status = await asyncio.wait_for(process.wait(), patience)
    except TimeoutError:
        raise StoreError(f"rebuilding weights from the store made no progress for {patience:.0f} s") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.stdout.read()
            await process.wait()
    cause = (await errors).decode(errors="replace").strip().rpartition("\n")[2]
    if status == REFUSED:
        raise WeightsError(cause)
    if status:
        raise StoreError(f"cannot rebuild weights from the store: {cause or f'the process ended with {status}'}")
