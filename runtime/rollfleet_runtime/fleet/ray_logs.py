"""What engines print, which Ray sends to the gateway, as records in the gateway's log that name their engine."""

import logging
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec
from ray._private import worker
from ray._private.ray_logging import global_worker_stdstream_dispatcher as dispatcher

# vLLM's warnings about what we do on purpose. Our kernels are compiled before serving, a rotary table is no weight, and
# a reload passes over an output layer only if it is tied.
_FALSE_ALARMS = re.compile(
    r"Using custom scheduler class rollfleet_runtime\."
    r"|Triton kernel JIT compilation during inference: _(digest|edit)\."
    r"|(\w*RotaryEmbedding|ParallelLMHead): Failed to load weights"
)
# This one ignores TQDM_DISABLE. An error may follow it on its line.
_PROGRESS_BAR = re.compile(r"\r?JIT kernel warmup \(\d+ compile keys\):[^\r\]]*\] *")


class _Record(msgspec.Struct):
    levelname: str
    name: str
    message: str
    exc_info: str | None = None


def relay_engine_logs() -> None:
    """Call it after `ray.init`."""
    dispatcher.remove_handler("ray_print_logs")
    dispatcher.add_handler("ray_print_logs", relay)
    # Ray prints a page about each process that is killed. The fleet logs a line with the cause.
    vars(worker)["print_to_stdstream"] = lambda *_, **__: None
    # Adopted engines belong to an earlier gateway's job, whose logs Ray would leave out.
    worker.global_worker._filter_logs_by_job = False


def relay(batch: dict[str, Any]) -> None:
    """`batch` is what one process has printed to one stream. Its writer has already filtered it by level."""
    # It prints a page every five seconds, though it scales nothing here.
    if batch.get("pid") == "autoscaler":
        return
    engine = batch.get("actor_name")
    for record in _records(batch["lines"], "WARNING" if batch["is_err"] else "INFO"):
        if record.name.startswith("vllm.") and _FALSE_ALARMS.match(record.message):
            continue
        level = logging.getLevelNamesMapping().get(record.levelname, logging.WARNING)
        text = "\n".join(filter(None, [record.message, record.exc_info]))
        fields = {"name": record.name, "levelno": level, "levelname": record.levelname}
        fields |= {"msg": f"{engine}: {text}", "engine": engine} if engine else {"msg": f"Ray: {text}"}
        logging.root.handle(logging.makeLogRecord(fields))


def _records(lines: list[str], plain_level: str) -> Iterator[_Record]:
    """Plain lines in a row, such as a native stack trace, stay together."""
    lines = [_PROGRESS_BAR.sub("", line) for line in lines]
    for is_plain, run in groupby(map(_read, filter(str.strip, lines)), key=lambda line: isinstance(line, str)):
        if is_plain:
            yield _Record(plain_level, "output", "\n".join(map(str, run)))
        else:
            yield from (record for record in run if isinstance(record, _Record))


def _read(line: str) -> _Record | str:
    try:
        return msgspec.json.decode(line, type=_Record)
    except msgspec.DecodeError:
        return line
