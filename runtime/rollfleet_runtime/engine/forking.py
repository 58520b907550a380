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
from multiprocessing.context import BaseContext, ForkServerContext, ForkServerProcess

from rollfleet_runtime.engine.causes import record_errors
from rollfleet_runtime.link.settings import Device

_PRELOADED = ["ray", "vllm.v1.engine.async_llm", "vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor", __name__]
# A GPU worker's imports may initialise CUDA, which does not survive a fork.
_PRELOADED_ON_CPU = ["vllm.v1.worker.cpu_worker", "vllm.v1.worker.cpu_model_runner"]


class ForkedProcess(ForkServerProcess):
    """Unlike its base, it inherits the environment as it is now rather than as it was when the server started."""

    def start(self) -> None:
        self._environment = dict(os.environ)
        super().start()

    def run(self) -> None:
        os.environ.clear()
        os.environ.update(self._environment)
        _give_vllm("vllm.v1.executor.multiproc_executor", multiprocessing.get_context("fork"))
        record_errors()
        threading.Thread(target=_end_with_actor, daemon=True).start()
        super().run()


class _Context(ForkServerContext):
    Process = ForkedProcess


def start_server(device: Device) -> None:
    """Returns at once, while the server imports."""
    multiprocessing.set_forkserver_preload(_PRELOADED + (_PRELOADED_ON_CPU if device == "cpu" else []))
    forkserver.ensure_running()


def use_server() -> None:
    """Wait until the server can fork, and have vLLM start its core there, unless the user asked for spawning."""
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") != "spawn":
        _give_vllm("vllm.v1.engine.utils", _Context())
    probe = ForkedProcess()
    probe.start()
    probe.join()


def _end_with_actor() -> None:
    """Ray ends a dead actor's process group, but not if Ray has died too."""
    if actor := multiprocessing.parent_process():
        actor.join()
        os.killpg(0, signal.SIGKILL)


def _give_vllm(module: str, context: BaseContext) -> None:
    vars(importlib.import_module(module))["get_mp_context"] = lambda: context
