"""Runs in each rank: vLLM's torch profiler, set up on demand so that the manifest need not mention it.

Neither function raises. One rank's error would leave the other ranks' answers unread, and vLLM out of step with them.
"""

import gzip
import logging
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from vllm.config import ProfilerConfig
from vllm.profiler.wrapper import TorchProfilerWrapper

log = logging.getLogger(__name__)


class _Profiler(TorchProfilerWrapper):  # type: ignore[misc]
    """Starts with the next step, stops by itself after `steps`, and keeps its trace in memory."""

    def __init__(self, worker: Any, steps: int) -> None:
        config = ProfilerConfig(
            profiler="torch",
            torch_profiler_dir=tempfile.gettempdir(),
            ignore_frontend=True,
            delay_iterations=1,
            max_iterations=steps,
        )
        activities = ["CPU"] if worker.device.type == "cpu" else ["CPU", "CUDA"]
        super().__init__(config, f"rank{worker.rank}", worker.local_rank, activities, self._keep)
        # vLLM's summary tables take longer than the trace, and go to the log.
        self.dump_cpu_time_total = self.dump_device_time_total = False
        self.trace = b""

    def __call__(self, step: Any) -> AbstractContextManager[Any]:
        """Stands in for the worker's `annotate_profile`, which fails in an engine that started with no profiler."""
        self.step()
        name = f"step: {len(step.num_scheduled_tokens)} samples, {step.total_num_scheduled_tokens} tokens"
        return torch.profiler.record_function(name)

    def _keep(self, profile: Any) -> None:
        with tempfile.TemporaryDirectory(prefix="rollfleet-profile-") as folder:
            profile.export_chrome_trace(str(path := Path(folder, "trace.json")))
            self.trace = gzip.compress(path.read_bytes(), compresslevel=1)


def start_profile(wrapper: Any, steps: int) -> None:
    try:
        profiler = _Profiler(wrapper.worker, steps)
        profiler.start()
        wrapper.worker.annotate_profile = profiler
    except Exception:
        log.exception("The profiler did not start")


def stop_profile(wrapper: Any) -> bytes:
    """The trace, or nothing if no step was recorded."""
    profiler: _Profiler | None = vars(wrapper.worker).pop("annotate_profile", None)
    if profiler is None:
        return b""
    profiler.stop()
    return profiler.trace
