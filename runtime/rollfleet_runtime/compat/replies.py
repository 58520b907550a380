"""Errors in the shape that OpenAI's and vLLM's clients read."""

import msgspec

from rollfleet.errors import RollfleetError


def error_body(error: RollfleetError) -> bytes:
    fields = {"message": str(error), "type": type(error).__name__, "param": None, "code": error.status}
    return msgspec.json.encode({"error": fields})
