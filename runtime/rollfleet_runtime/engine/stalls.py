"""Whether an engine that makes no progress is hung or only slow.

Progress is a finished step, or an answer from every rank. Time alone cannot tell a hang from a long prefill or a kernel
being compiled, so a short silence condemns an engine only with evidence from its processes. Without that, a silence far
beyond the engine's own habits makes it *stalled*: its samples leave, which costs little if it was only slow.
"""

from rollfleet_runtime.engine.processes import STOPPED_S, Activity
from rollfleet_runtime.link.messages import Broken
from rollfleet_runtime.link.settings import Device

ASLEEP_S = 10
STALLED_S = 10
# A rank that waits for a hung GPU spins, just as a working one does.
SPINNING_S = {"gpu": 120, "cpu": 600}
LONG_TASK_S = 1800
_WORKING_CPU_SHARE = 0.03
_STALLED_RATIO = 3
# For each second of progress. One slow step is half forgotten after ten minutes.
_FORGETTING = 0.5 ** (1 / 600)


class StallJudge:
    """Told once a second how things stand. It counts those calls, so its own delays blame no one."""

    def __init__(self, device: Device) -> None:
        self._spinning_s = SPINNING_S[device]
        self._silent = self._stopped = self._asleep = self._excused = 0
        self._slowest_step = 0.0
        self._cpu_seconds = 0.0

    @property
    def stalled(self) -> bool:
        return self._silent >= max(STALLED_S, _STALLED_RATIO * self._slowest_step)

    def progressed(self) -> None:
        self._slowest_step = max(self._silent, self._slowest_step * _FORGETTING)
        self._silent = self._stopped = self._asleep = self._excused = 0

    def silent(self, activity: Activity, asked: bool, long_task: bool) -> Broken | None:
        """A second has passed with no progress, and `asked` if some is due. Returns why it is hung, if it is.

        A `long_task`, such as an update, a sleep or a profile, may hold up steps.
        """
        working = activity.runnable or abs(activity.cpu_seconds - self._cpu_seconds) > _WORKING_CPU_SHARE
        self._cpu_seconds = activity.cpu_seconds
        self._silent = self._silent + (not long_task) if asked else 0
        self._excused = self._excused + long_task if asked else 0
        self._stopped = self._stopped + 1 if activity.stopped else 0
        self._asleep = 0 if working or long_task or not asked else self._asleep + 1
        if self._stopped >= STOPPED_S:
            return Broken(f"one of its processes has been frozen for {self._stopped} s", "frozen")
        if self._asleep >= ASLEEP_S:
            return Broken(f"its processes have been deadlocked for {self._asleep} s", "hung")
        if self._silent >= self._spinning_s or self._excused >= LONG_TASK_S:
            return Broken(f"it has finished no step for {self._silent + self._excused} s", "hung")
        return None
