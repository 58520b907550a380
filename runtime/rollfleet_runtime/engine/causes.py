"""Why vLLM failed. It tells its caller only to "see root cause above", so its processes note each error they log."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rollfleet.errors import UnavailableError

_ERRORS_FILE = "ROLLFLEET_ERRORS_FILE"


@contextmanager
def root_cause() -> Iterator[None]:
    """Around an engine's start: a failure raises the first error that any of its processes logged."""
    descriptor, name = tempfile.mkstemp()
    # Reached through this process from now on, so that no kill can leave it behind.
    Path(name).unlink()
    os.environ[_ERRORS_FILE] = f"/proc/{os.getpid()}/fd/{descriptor}"
    try:
        yield
    except Exception as error:
        raise UnavailableError([*logged_errors(), _summary(error)][0]) from None


def logged_errors() -> list[str]:
    return Path(os.environ[_ERRORS_FILE]).read_text(errors="replace").splitlines()


def record_errors() -> None:
    """Call it in vLLM's core process, before that forks its ranks."""
    make_record = logging.getLogRecordFactory()

    def record_and_note(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
            with suppress(OSError, KeyError), Path(os.environ[_ERRORS_FILE]).open("a") as file:
                print(_summary(record.exc_info[1]), file=file)
        return record

    logging.setLogRecordFactory(record_and_note)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:1000]
