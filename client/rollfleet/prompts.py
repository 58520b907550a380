"""Prompts and sampling arguments as users write them, checked and turned into wire messages."""

import struct
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import msgspec

from rollfleet.batches import INT32, as_array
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

    def __post_init__(self) -> None:
        for name in ("sampling", "chat_template_kwargs"):
            if not isinstance(value := getattr(self, name), Mapping | None):
                raise InvalidRequestError(f"A prompt's {name} must be a dict, not {type(value).__name__}.")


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


def check_prompts(prompts: object) -> None:
    # Iterating over a string would sample from each of its characters.
    if isinstance(prompts, str | bytes | Prompt | Mapping) or not _iterable(prompts):
        raise InvalidRequestError(f"Pass a list of prompts, even for one prompt, not {type(prompts).__name__}.")


def _iterable(prompts: object) -> bool:
    """A dataset may offer nothing but indexing."""
    return isinstance(prompts, Iterable | AsyncIterable) or hasattr(prompts, "__getitem__")


def _sampling(arguments: Mapping[str, Any]) -> Sampling:
    given = {name: value for name, value in arguments.items() if value is not None}
    known = Sampling.__struct_fields__
    if unknown := given.keys() - known:
        name = min(map(str, unknown))
        advice = [f"Did you mean `{close}`?" for close in get_close_matches(name, known, n=1)]
        advice.append(f"The arguments are: {', '.join(known)}.")
        raise InvalidRequestError(f"Bad sampling argument: unknown field `{name}`. {advice[0]}")
    try:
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
        problem = f"expected token ids, a string or chat messages, not {type(content).__name__}."
        raise InvalidRequestError(f"{problem} One prompt alone also goes in a list of prompts.")
    if not content:
        raise InvalidRequestError("it is empty.")
    if isinstance(content, str):
        return Text(content)
    if isinstance(content[0], Mapping):
        try:
            chat = {"messages": content, "template_kwargs": dict(prompt.chat_template_kwargs or {})}
            return msgspec.convert(msgspec.to_builtins(chat), Chat)
        except (msgspec.ValidationError, TypeError) as error:
            raise InvalidRequestError(f"bad chat messages (send an image as a data: URL): {error}") from None
    return _token_ids(content)


def _token_ids(content: Sequence[Any]) -> bytes:
    if isinstance(content[0], bool):
        raise InvalidRequestError("it holds booleans, as a mask does. Pass the token ids.")
    try:
        ids = as_array(content, INT32)
    except struct.error, TypeError:
        if not all(isinstance(token, Integral) for token in content):
            raise InvalidRequestError("token ids must be a flat list of integers.") from None
        raise InvalidRequestError(f"token id {max(content, key=abs)} is outside the vocabulary.") from None
    if (lowest := ids.min()) < 0:
        raise InvalidRequestError(f"token id {lowest} is outside the vocabulary.")
    return ids.tobytes()
