"""Prompts and sampling arguments as users write them, checked and turned into wire messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from rollfleet.errors import InvalidRequestError
from rollfleet.wire.samples import Ask, Chat, Text
from rollfleet.wire.sampling import Sampling

Content = str | Sequence[int] | Sequence[Mapping[str, Any]]

_MAX_SESSION_LENGTH = 256


@dataclass(frozen=True)
class Prompt:
    """A prompt with settings of its own."""

    content: Content
    """Token ids, a string, or chat messages."""
    metadata: Any = None
    """Anything: it comes back as `Group.metadata`, and never leaves this process."""
    session: str | None = None
    """Prompts of one session go to one engine when they can, to reuse its cache."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Sampling arguments that override those of the call."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Passed to the chat template, such as `tools` or `enable_thinking`."""


PromptLike = Prompt | Content


class AskMaker:
    """Applies the arguments of one call to its prompts. With `arguments` None, it asks for scores."""

    def __init__(self, arguments: Mapping[str, Any] | None) -> None:
        self._arguments = arguments
        self.sampling = None if arguments is None else _sampling(arguments)

    def make(self, index: int, given: PromptLike) -> tuple[Ask, Any]:
        """The message for a prompt, and the metadata to return with its group."""
        prompt = given if isinstance(given, Prompt) else Prompt(given)
        try:
            sampling = self.sampling
            if prompt.sampling and self._arguments is not None:
                sampling = _sampling({**self._arguments, **prompt.sampling})
            session = None if prompt.session is None else str(prompt.session)
            if session and len(session) > _MAX_SESSION_LENGTH:
                raise InvalidRequestError(f"its session is longer than {_MAX_SESSION_LENGTH} characters.")
            return Ask(index, _content(prompt), sampling, session), prompt.metadata
        except InvalidRequestError as error:
            raise InvalidRequestError(f"Prompt {index}: {error}") from None


def refuse_lone_prompt(prompts: object) -> None:
    """Iterating over a string would sample from each of its characters."""
    if isinstance(prompts, str | bytes | Prompt | Mapping):
        raise InvalidRequestError("Pass a list of prompts, even for one prompt.")


def _sampling(arguments: Mapping[str, Any]) -> Sampling:
    try:
        given = {name: value for name, value in arguments.items() if value is not None}
        plain = msgspec.to_builtins(given, enc_hook=_plain_value, str_keys=True)
        return msgspec.convert(plain, Sampling, str_keys=True)
    except (msgspec.ValidationError, TypeError, OverflowError) as error:
        raise InvalidRequestError(f"Bad sampling argument: {error}") from None


def _plain_value(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return value.tolist()


def _content(prompt: Prompt) -> bytes | Text | Chat:
    content: Any = prompt.content
    if hasattr(content, "tolist"):
        content = content.tolist()
    if not isinstance(content, str | list | tuple | range):
        raise InvalidRequestError(f"expected token ids, a string or chat messages, not {type(content).__name__}.")
    if not content:
        raise InvalidRequestError("it is empty.")
    if isinstance(content, str):
        return Text(content)
    if isinstance(content[0], Mapping):
        try:
            chat = {"messages": content, "template_kwargs": dict(prompt.chat_template_kwargs)}
            return msgspec.convert(msgspec.to_builtins(chat), Chat)
        except (msgspec.ValidationError, TypeError) as error:
            raise InvalidRequestError(f"bad chat messages (send an image as a data: URL): {error}") from None
    return _token_ids(content)


def _token_ids(content: Sequence[Any]) -> bytes:
    try:
        ids = np.asarray(content)
    except ValueError:
        raise InvalidRequestError("token ids must be a flat list of integers.") from None
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InvalidRequestError("token ids must be a flat list of integers.")
    if (outside := ids[(ids < 0) | (ids >= 2**31)]).size:
        raise InvalidRequestError(f"token id {outside[0]} is outside the vocabulary.")
    return ids.astype("<i4").tobytes()
