"""What the gateway and its translator say to each other. `number` names an HTTP request."""

from typing import Literal

import msgspec

from rollfleet.wire.samples import Ask, Tokens
from rollfleet_runtime.link.messages import Features

Route = Literal["completions", "chat", "generate", "render", "tokenize", "detokenize"]


class Model(msgspec.Struct, frozen=True, array_like=True):
    """All that decides how a pool's requests are rendered and parsed."""

    source: str
    engine_args: bytes
    """As JSON, so that a model can be a key."""


class Translate(msgspec.Struct, tag=0, array_like=True):
    number: int
    route: Route
    model: Model
    name: str
    """What the reply calls the model."""
    body: bytes
    headers: dict[str, str]
    histories: list[bytes] | None
    """In a session: the token ids of the segments that this turn may extend."""


class Step(msgspec.Struct, tag=1, array_like=True, gc=False):
    """New tokens of a sample that is streamed."""

    number: int
    prompt: int
    sample: int
    tokens: Tokens


class Ended(msgspec.Struct, tag=2, array_like=True):
    number: int
    prompt: int
    sample: int
    completion: msgspec.Raw
    """The whole `Completion`, with the tokens that were streamed."""
    aborted: bool = False


class Cancel(msgspec.Struct, tag=3, array_like=True):
    number: int


class Wanted(msgspec.Struct, tag=4, array_like=True):
    """A prompt to sample. Each of its samples gets an `Ended`, or the whole request is cancelled."""

    number: int
    ask: Ask
    prompt_ids: bytes
    features: Features | None = None


class Event(msgspec.Struct, tag=5, array_like=True, gc=False):
    """Part of a stream's reply."""

    number: int
    data: bytes


class Answer(msgspec.Struct, tag=6, array_like=True):
    """The last message about a request. After events, its body is empty."""

    number: int
    status: int
    body: bytes


class Publish(msgspec.Struct, array_like=True):
    """To the publisher, whose `Answer` holds the new version, or a `Failure`."""

    number: int
    folder: str


ToTranslator = Translate | Step | Ended | Cancel
FromChild = Wanted | Event | Answer
