"""The operator's log: JSON lines, with the same keys as a gateway's."""

import logging

from rollfleet.json_logs import JSON_LINES


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JSON_LINES)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("rollfleet_operator").setLevel(logging.INFO)


def about_fleet(key: tuple[str, str]) -> dict[str, str]:
    return {"namespace": key[0], "fleet": key[1]}
