"""The log line that the operator and the runtime share. The client itself never imports this."""

from pythonjsonlogger.json import JsonFormatter

JSON_LINES = JsonFormatter(
    ["levelname", "name", "message"], rename_fields={"levelname": "level", "name": "logger"}, timestamp="time"
)
