"""The JSON bodies under `/v1/sessions`."""

from typing import Annotated, Literal

import msgspec

SESSIONS_PATH = "/v1/sessions"
DEFAULT_TTL_S = 3600.0

FinishReason = Literal["stop", "length", "abort"]


class OpenSession(msgspec.Struct, forbid_unknown_fields=True):
    ttl: Annotated[float, msgspec.Meta(gt=0, le=7 * 24 * 3600)] = DEFAULT_TTL_S
    """Seconds without use after which the session is dropped."""


class Session(msgspec.Struct, frozen=True):
    id: str
    base_url: str
    """What an OpenAI client takes as its base URL. Its API key is the fleet's token."""


class Turn(msgspec.Struct):
    """Where one reply lies in its segment."""

    start: int
    end: int
    finish_reason: FinishReason


class Segment(msgspec.Struct):
    """Turns that each extend the one before. Every list but `turns` has an entry for each token."""

    token_ids: list[int]
    mask: list[bool]
    """True where the policy sampled the token."""
    logprobs: list[float]
    """0 outside `mask`."""
    versions: list[int]
    """-1 outside `mask`."""
    turns: list[Turn]


class Segments(msgspec.Struct):
    segments: list[Segment]
