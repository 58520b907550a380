"""The MessagePack messages on the WebSocket at `/v1/samples`.

A client sends `Submit`. The gateway answers each prompt that is not withdrawn once, with a `Finished` or a `Refused`,
and sends a `Tick` every second. Closing the socket cancels whatever is unfinished.
"""

from array import array
from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollfleet.wire.failure import Failure
from rollfleet.wire.limits import MAX_PROMPTS_PER_CALL
from rollfleet.wire.sampling import Sampling

SAMPLES_PATH = "/v1/samples"
TICK_S = 1.0


class Text(msgspec.Struct, frozen=True, tag=True):
    text: str


class Chat(msgspec.Struct, frozen=True, tag=True):
    messages: list[dict[str, Any]]
    template_kwargs: dict[str, Any] = {}

    @property
    def has_media(self) -> bool:
        parts = (part for turn in self.messages if isinstance(turn.get("content"), list) for part in turn["content"])
        return any(not isinstance(part, dict) or part.get("type") != "text" for part in parts)


class Ask(msgspec.Struct, array_like=True):
    """One prompt. Token ids are little-endian int32, here and in every other `bytes` field of ids or versions."""

    index: int
    content: bytes | Text | Chat
    sampling: Sampling | None
    """None asks for a score."""
    session: Annotated[str, Meta(max_length=256)] | None = None


class Submit(msgspec.Struct):
    asks: Annotated[list[Ask], Meta(max_length=MAX_PROMPTS_PER_CALL)]
    withdrawn: set[int] = set()
    """Indices of earlier prompts whose answers are no longer wanted."""


class Tokens(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Generated tokens, as arrays that join by concatenation. Logprobs are little-endian float32."""

    ids: bytes = b""
    logprobs: bytes = b""
    versions: bytes = b""
    top_ids: bytes = b""
    top_logprobs: bytes = b""
    masks: bytes = b""
    """From engines with `return_sampling_mask`: for each token, the ids that it was sampled from, and then -1."""

    def __len__(self) -> int:
        return len(self.ids) // 4

    @classmethod
    def joined(cls, parts: Iterable[Tokens]) -> Tokens:
        return cls(*map(b"".join, zip(*map(msgspec.structs.astuple, parts), strict=True)))

    def sampling_mask(self) -> list[list[int]] | None:
        """None unless every token has one."""
        masks = [list(ids) for is_end, ids in groupby(array("i", self.masks), (-1).__eq__) if not is_end]
        return masks if masks and len(masks) == len(self) else None


class Array(msgspec.Struct, array_like=True, frozen=True, gc=False):
    dtype: str
    shape: list[int]
    data: bytes


class Completion(msgspec.Struct, omit_defaults=True, gc=False):
    tokens: Tokens
    finish_reason: Literal["stop", "length"]
    stop_reason: int | str | None = None
    text: str | None = None
    prompt_ids: Array | None = None
    prompt_logprobs: Array | None = None
    """With `prompt_ids`: a row for each prompt token but the first, holding that token and then the likeliest."""
    prompt_ranks: Array | None = None
    routed_experts: Array | None = None
    scores: Array | None = None


class Finished(msgspec.Struct, tag=True, array_like=True):
    index: int
    prompt_ids: bytes | None
    """None when the client sent ids."""
    completions: list[msgspec.Raw]
    """Each is a `Completion`, as its engine encoded it."""


class Refused(msgspec.Struct, tag=True, array_like=True):
    index: int
    failure: Failure


class Tick(msgspec.Struct, tag=True, array_like=True):
    version: int
    """No sample submitted from now on will hold an older token."""
    capacity: int
    """How many samples the pool's engines hold when full."""
    problem: str | None
    """Why the pool cannot sample, if it cannot."""


class Closing(msgspec.Struct, tag=True, array_like=True):
    failure: Failure


Reply = Finished | Refused | Tick | Closing
