"""An error on its way to a client, which raises it again as the same class."""

from typing import Self

import msgspec

from rollfleet import errors
from rollfleet.errors import InvalidRequestError, RollfleetError, UnavailableError


class Failure(msgspec.Struct, frozen=True):
    type: str
    message: str

    @classmethod
    def of(cls, error: RollfleetError) -> Self:
        return cls(type(error).__name__, str(error))

    def error(self, prefix: str = "") -> RollfleetError:
        kind = getattr(errors, self.type, None)
        if isinstance(kind, type) and issubclass(kind, RollfleetError):
            return kind(prefix + self.message)
        return RollfleetError(prefix + self.message)


class ErrorReply(msgspec.Struct):
    """The JSON body of every reply that is not a success."""

    error: Failure


def error_from_reply(status: int, body: bytes) -> RollfleetError:
    try:
        return msgspec.json.decode(body, type=ErrorReply).error.error()
    except msgspec.DecodeError:
        # A proxy answered, or this was a WebSocket handshake.
        message = f"HTTP {status}: {body[:400].decode(errors='replace')}"
    if status in (502, 503, 504):
        return UnavailableError(message)
    return InvalidRequestError(message) if status < 500 else RollfleetError(message)
