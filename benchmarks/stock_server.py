"""Stock vLLM as a baseline: its settings, and its OpenAI server on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from benchmarks.models import DEVICE

ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "ERROR"}
ENVIRONMENT |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "GLOO_SOCKET_IFNAME": "lo"}
if DEVICE == "cpu":
    ENVIRONMENT |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "TORCH_COMPILE_DISABLE": "1"}
CPU_MEMORY = {"kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.01} if DEVICE == "cpu" else {}
_START_S = 600


@dataclass
class StockServer:
    url: str
    pid: int
    cold_start_s: float
    """From its launch to its first sampled token."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def own_process_group(command, **options):
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def wait_for_completion(url, process):
    body = json.dumps({"model": "m", "prompt": [1], "max_tokens": 1, "logprobs": 0, "return_tokens_as_token_ids": True})
    request = urllib.request.Request(f"{url}/v1/completions", body.encode(), {"Content-Type": "application/json"})
    deadline = time.monotonic() + _START_S
    while time.monotonic() < deadline and process.poll() is None:
        try:
            return urllib.request.urlopen(request, timeout=_START_S).read()
        except urllib.error.HTTPError as error:
            if error.code != 503:
                raise RuntimeError(error.read().decode()) from None
        except OSError:
            pass
        time.sleep(0.05)
    raise RuntimeError(f"{url} did not start")


@contextmanager
def stock_server(checkpoint, engine_args):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={checkpoint}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=m", "--disable-uvicorn-access-log"]
    for name, value in engine_args.items():
        flag = "--" + name.replace("_", "-")
        command += [flag] if value is True else [flag, value if isinstance(value, str) else json.dumps(value)]
    started = time.monotonic()
    with own_process_group(command, env=os.environ | ENVIRONMENT) as process:
        wait_for_completion(url := f"http://127.0.0.1:{port}", process)
        yield StockServer(url, process.pid, time.monotonic() - started)
