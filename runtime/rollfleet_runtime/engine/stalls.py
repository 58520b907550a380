"""Whether an engine that makes no progress is hung or only slow.

Progress is a finished step, or an answer from every rank. Time alone cannot tell a long prefill on a busy host from a
hang, so a short silence counts only with evidence from the processes.
"""

from rollfleet_runtime.engine.processes import STOPPED_S, Activity
from rollfleet_runtime.link.settings import Device

ASLEEP_S = 10
# A rank that waits for a hung GPU spins, just as a working one does.
SPINNING_S = {"gpu": 120, "cpu": 600}
UPDATING_S = 1800
_WORKING_CPU_SHARE = 0.03


class StallJudge:
    """Told once a second how things stand. It counts those calls, so its own delays blame no one."""

    def __init__(self, device: Device) -> None:
        self._spinning_s = SPINNING_S[device]
        self._silent = self._stopped = self._asleep = 0
        self._cpu_seconds = 0.0

    def progressed(self) -> None:
        self._silent = self._stopped = self._asleep = 0

    def silent(self, activity: Activity, asked: bool, updating: bool) -> str | None:
        """A second has passed with no progress, and `asked` if some is due. Returns why it is hung, if it is."""
        working = activity.runnable or abs(activity.cpu_seconds - self._cpu_seconds) > _WORKING_CPU_SHARE
        self._cpu_seconds = activity.cpu_seconds
        self._silent = self._silent + 1 if asked else 0
        self._stopped = self._stopped + 1 if activity.stopped else 0
        self._asleep = 0 if working or updating or not asked else self._asleep + 1
        if self._stopped >= STOPPED_S:
            return f"one of its processes has been frozen for {self._stopped} s"
        if self._asleep >= ASLEEP_S:
            return f"its processes have been deadlocked for {self._asleep} s"
        if self._silent >= (UPDATING_S if updating else self._spinning_s):
            return f"it has finished no step for {self._silent} s"
        return None
