"""Shows a transfer on stderr, once it has lasted long enough to wonder about."""

import sys
import threading
import time
from typing import Self

from rich.console import Console
from rich.progress import Progress

_QUIET_S = 3.0
_LINE_EVERY_S = 15.0


class TransferProgress:
    """A bar on a terminal, and an occasional line in a log."""

    def __init__(self, title: str, total: int, shown: bool = True) -> None:
        self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
        self._bar.add_task(title, total=total)
        self._task = self._bar.tasks[0]
        self._due = time.monotonic() + _QUIET_S
        self._shown = shown
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._shown = False
            if self._bar.live.is_started:
                self._bar.stop()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self._bar.advance(self._task.id, amount)
            if not self._shown or time.monotonic() < self._due:
                return
            self._due = time.monotonic() + _LINE_EVERY_S
            if self._bar.console.is_terminal:
                self._bar.start()
            else:
                print(f"{self._task.description}: {self._task.percentage:.0f}%", file=sys.stderr, flush=True)
