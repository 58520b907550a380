"""What is said of one route."""

from dataclasses import dataclass
from typing import Any

import msgspec


@dataclass(frozen=True)
class Raw:
    """A body that is not JSON."""

    media_type: str


@dataclass(frozen=True)
class Operation:
    """`body` and `reply` are each a type that msgspec knows, a `Raw`, or None when there is none."""

    summary: str
    query: type[msgspec.Struct] | None = None
    body: Any = None
    reply: Any = None
    status: int = 200
    body_required: bool = True
    streams: bool = False
    """Whether the reply comes as server-sent events when the body asks for that."""


def fields(name: str, /, **types: Any) -> type[msgspec.Struct]:
    """The type of a small object that a route writes as a dict."""
    return msgspec.defstruct(name, list(types.items()))
