"""The messages on an engine's connection. A frame holds a list of them.

A sample gets a new ticket each time that it is sent to an engine, and each ticket is answered once: by `Done`,
`HandedBack` or `Failed`. An aborted ticket is not answered.
"""

from typing import Literal

import msgspec

from rollfleet.wire.failure import Failure
from rollfleet.wire.samples import Chat, Tokens
from rollfleet.wire.sampling import Sampling

HEARTBEAT_S = 1.0

# Why an engine was lost, in few enough kinds to label a metric.
Cause = Literal["start", "died", "frozen", "hung", "unreachable", "node", "update", "sleep"]


class Leg(msgspec.Struct, array_like=True, gc=False):
    ticket: int
    index: int
    """The sample's place in its group."""
    prefix: Tokens | None


class Image(msgspec.Struct, array_like=True):
    digest: str
    tensors: bytes
    """As vLLM encodes them."""
    offset: int
    length: int
    is_embed: list[bool] | None
    """Which of those tokens of the prompt stand for it. None: all."""


class Features(msgspec.Struct, tag=True):
    """Images that have been through the model's processor."""

    images: list[Image]


class Run(msgspec.Struct, tag=0, array_like=True):
    prompt_ids: bytes
    media: Chat | Features | None
    sampling: Sampling | None
    movable: bool
    chunk: int
    """Hand each sample back after this many tokens. 0: never."""
    legs: list[Leg]
    stream: bool = False
    """Report tokens as they come, as `Stepped`, in place of progress records."""


class Recall(msgspec.Struct, tag=1, array_like=True):
    """Hand these back now, except any that cannot move and has begun."""

    tickets: list[int]


class Abort(msgspec.Struct, tag=2, array_like=True):
    tickets: list[int]


class Done(msgspec.Struct, tag=3, array_like=True, gc=False):
    ticket: int
    completion: msgspec.Raw
    first_version: int = 0


class HandedBack(msgspec.Struct, tag=4, array_like=True, gc=False):
    ticket: int
    tokens: Tokens


class Failed(msgspec.Struct, tag=5, array_like=True):
    ticket: int
    failure: Failure


class Progress(msgspec.Struct, tag=6, array_like=True):
    """The heartbeat. The gateway decodes `records` only if it needs them."""

    records: bytes
    """`Records` of the tokens since the last report."""
    whole: bool
    """The records go back to each leg's start, so earlier ones can be dropped."""


class Broken(msgspec.Struct, tag=7, array_like=True):
    reason: str
    cause: Cause = "died"


class Stepped(msgspec.Struct, tag=8, array_like=True, gc=False):
    ticket: int
    tokens: Tokens


class Usage(msgspec.Struct, tag=9, array_like=True, kw_only=True):
    """Sent with each heartbeat. Its counts are of the `seconds` since the last."""

    seconds: float = HEARTBEAT_S
    tokens: int = 0
    samples: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt tokens that the prefix cache held."""
    pauses: list[float] = []
    """How long each change of weights stopped the engine, in seconds."""
    kv_cache_usage: float = 0.0
    stalled: bool = False
    """Its step is overdue, though it may yet end."""


Records = dict[int, Tokens]
Order = Run | Recall | Abort
Report = Done | HandedBack | Failed | Progress | Broken | Stepped | Usage
