"""The environment variables of an engine's processes, set before vLLM is imported."""

import os

from rollfleet_runtime.link.settings import EngineSettings

# `rollfleet up` starts Ray with a home of its own, and names the user's here.
REAL_HOME = "ROLLFLEET_USER_HOME"


def prepare_environment(settings: EngineSettings, gpus: list[str], address: str) -> None:
    if home := os.environ.get(REAL_HOME):
        os.environ["HOME"] = home
    # Kubernetes sets this for a Service named vllm, and vLLM would take it for a port of its own.
    os.environ.pop("VLLM_PORT", None)
    # Other trainers need this, and vLLM would then load any pickle in the image features that a client sends.
    os.environ.pop("VLLM_ALLOW_INSECURE_SERIALIZATION", None)
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    # Without an address, vLLM finds one by aiming a socket at a public DNS server.
    os.environ.setdefault("VLLM_HOST_IP", address)
    # On CPU, every start warns of a dozen things that no user can change.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR" if settings.device == "cpu" else "WARNING")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning,ignore:resource_tracker")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TQDM_DISABLE", "1")
    # The profiler's library prints each start and stop at a level above its errors.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if settings.hosts == 1 or address.startswith("127."):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if settings.device == "cpu":
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ["OMP_NUM_THREADS"] = str(settings.cpu_threads)
        # A lone rank then runs in the core's process, where the two do not spin while they wait for each other.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        if settings.engine_args.get("enforce_eager", True):
            # vLLM would still compile part of its sampler, which takes seconds and needs a C++ compiler.
            os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
