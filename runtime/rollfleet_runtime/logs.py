"""How the runtime's programs log: to standard error, as text on a terminal and as JSON lines anywhere else."""

import logging
import os
import sys

from pythonjsonlogger.json import JsonFormatter

from rollfleet.errors import InvalidRequestError
from rollfleet.json_logs import JSON_LINES

_FORMATTERS: dict[str, logging.Formatter] = {
    "text": logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"),
    "json": JSON_LINES,
}


def configure_logging() -> None:
    chosen = os.environ.get("ROLLFLEET_LOG_FORMAT") or ("text" if sys.stderr.isatty() else "json")
    if chosen not in _FORMATTERS:
        raise InvalidRequestError(f"ROLLFLEET_LOG_FORMAT is {chosen!r}. Set it to text or json.")
    _log_through(_FORMATTERS[chosen])


def configure_engine_logging() -> None:
    """An engine's lines are read by its gateway. These have the keys of vLLM's own JSON."""
    _log_through(JsonFormatter(["levelname", "name", "message"]))
    # vLLM applies its level only once it has an engine's configuration.
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())


def about_engine(log: logging.Logger, engine: str) -> logging.LoggerAdapter[logging.Logger]:
    return logging.LoggerAdapter(log, {"engine": engine})


def _log_through(formatter: logging.Formatter) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("rollfleet_runtime").setLevel(logging.INFO)
