"""Starts vLLM's processes by forking a server that has already imported vLLM, which is most of an engine's start.

In a Ray actor vLLM would spawn each one, and each would import everything again. The server never touches a device, so
forking it is safe, as is forking ranks from the core: that is vLLM's default outside Ray.
"""

import importlib
import multiprocessing
import os
import signal
import threading
from multiprocessing import forkserver
from multiprocessing.context import BaseContext, ForkServerContext, ForkServerProcess, SpawnContext, SpawnProcess

from rollfleet_runtime.engine.causes import record_errors
from rollfleet_runtime.logs import configure_engine_logging

_CORE_CALLS = "rollfleet_runtime.engine.core_calls"
_KV_BLOCKS = "rollfleet_runtime.engine.kv_blocks"
_EXECUTOR = "vllm.v1.executor.multiproc_executor"


class ForkedProcess(ForkServerProcess):
    """Unlike its base, it inherits the environment as it is now rather than as it was when the server started."""

    def start(self) -> None:
        self._environment = dict(os.environ)
        super().start()

    def run(self) -> None:
        os.environ.clear()
        os.environ.update(self._environment)
        _give_vllm(_EXECUTOR, multiprocessing.get_context("fork"))
        _prepare_core()
        super().run()


class _SpawnedProcess(SpawnProcess):
    def run(self) -> None:
        _give_vllm(_EXECUTOR, _SpawningRanks())
        _prepare_core()
        super().run()


class _SpawnedRank(SpawnProcess):
    """A forked rank inherits this from the core."""

    def run(self) -> None:
        importlib.import_module(_KV_BLOCKS).zero_new_blocks()
        super().run()


class _Forking(ForkServerContext):
    Process = ForkedProcess


class _Spawning(SpawnContext):
    Process = _SpawnedProcess


class _SpawningRanks(SpawnContext):
    Process = _SpawnedRank


def start_server() -> None:
    """Returns at once, while the server imports."""
    multiprocessing.set_forkserver_preload(["rollfleet_runtime.engine.preload"])
    forkserver.ensure_running()


def use_server() -> None:
    """Wait until the server can fork, and have vLLM start its core there, unless the user asked for spawning."""
    spawn = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "spawn"
    _give_vllm("vllm.v1.engine.utils", _Spawning() if spawn else _Forking())
    probe = ForkedProcess()
    probe.start()
    probe.join()


def _prepare_core() -> None:
    configure_engine_logging()
    record_errors()
    importlib.import_module(_CORE_CALLS).install()
    threading.Thread(target=_end_with_actor, daemon=True).start()


def _end_with_actor() -> None:
    """Ray ends a dead actor's process group, but not if Ray has died too."""
    if actor := multiprocessing.parent_process():
        actor.join()
        os.killpg(0, signal.SIGKILL)


def _give_vllm(module: str, context: BaseContext) -> None:
    vars(importlib.import_module(module))["get_mp_context"] = lambda: context
