"""An engine's processes on one host. They form a process group, so that one signal ends them all."""

import asyncio
import os
import re
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import psutil

from rollfleet.errors import UnavailableError

STOPPED_S = 5
_EXIT_S = 25.0
_RANK_POLL_S = 0.2
_NATIVE_SHARED_MEMORY = re.compile(r"/dev/shm/vllm_dist_\S+$", re.MULTILINE)


@dataclass(frozen=True)
class ProcessGroup:
    id: int
    created: float


@dataclass(frozen=True)
class Activity:
    """What the processes under this one are doing."""

    stopped: bool
    runnable: bool
    cpu_seconds: float


def lead_group() -> ProcessGroup:
    """Become a group's leader, with Python's resource tracker left outside the group.

    The tracker then survives a kill of the group, and removes its shared memory and semaphores.
    """
    os.setpgid(0, os.getpgid(os.getppid()))
    resource_tracker.ensure_running()
    os.setpgid(0, 0)
    return ProcessGroup(os.getpid(), psutil.Process().create_time())


def kill_group(group: ProcessGroup) -> None:
    """Kill every process of `group`, frozen or not, and wait until their memory is free."""
    with suppress(psutil.NoSuchProcess):
        if abs(psutil.Process(group.id).create_time() - group.created) > 2:
            return
    deadline = time.monotonic() + _EXIT_S
    with suppress(ProcessLookupError):
        os.killpg(group.id, signal.SIGKILL)
        while any(_holds_memory(pid, group) for pid in psutil.pids()) and time.monotonic() < deadline:
            time.sleep(0.02)


def _holds_memory(pid: int, group: ProcessGroup) -> bool:
    try:
        if os.getpgid(pid) != group.id:
            return False
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except ProcessLookupError, psutil.NoSuchProcess:
        return False


def read_activity() -> Activity:
    states, cpu_seconds = set(), 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess), process.oneshot():
            states.add(process.status())
            cpu_seconds += sum(process.cpu_times()[:4])
    runnable = bool(states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})
    return Activity(psutil.STATUS_STOPPED in states, runnable, cpu_seconds)


def ranks_under(pid: int) -> list[psutil.Process]:
    return psutil.Process(pid).children()


async def until_one_ends(ranks: list[psutil.Process]) -> None:
    """vLLM itself first gives the other ranks nine seconds to exit, which they spend waiting for the dead one."""
    with suppress(psutil.NoSuchProcess):
        while all(rank.status() != psutil.STATUS_ZOMBIE for rank in ranks):
            await asyncio.sleep(_RANK_POLL_S)


def unlink_native_shared_memory() -> None:
    """The resource tracker does not know the files of vLLM's CPU collectives. Once mapped, they need no name."""
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            for name in set(_NATIVE_SHARED_MEMORY.findall(Path(f"/proc/{process.pid}/maps").read_text())):
                Path(name).unlink(missing_ok=True)


async def watch_for_stopped(work: asyncio.Future[Any]) -> None:
    """Wait for `work`, and raise if one of the processes stays stopped meanwhile."""
    stopped_for = 0
    while not (await asyncio.wait([work], timeout=1))[0]:
        stopped_for = stopped_for + 1 if (await asyncio.to_thread(read_activity)).stopped else 0
        if stopped_for > STOPPED_S:
            raise UnavailableError("one of its processes is frozen")
