"""The operator's log: JSON lines, with the same keys as a gateway's."""

import logging

from pythonjsonlogger.json import JsonFormatter


def log_as_json() -> None:
    handler, renamed = logging.StreamHandler(), {"levelname": "level", "name": "logger"}
    handler.setFormatter(JsonFormatter(["levelname", "name", "message"], rename_fields=renamed, timestamp="time"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("rollfleet_operator").setLevel(logging.INFO)


def about_fleet(key: tuple[str, str]) -> dict[str, str]:
    return {"namespace": key[0], "fleet": key[1]}
