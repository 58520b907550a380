"""Tokens as text. vLLM's detokenizer decides what the text is, and is given less to do."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import TokenizersBackend
from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

UNFINISHED = "\ufffd"
_CONTEXT_TOKENS = 16


class Speller:
    """A tokenizer that decodes quickly. transformers checks each id in Python, which costs more than decoding it."""

    def __init__(self, tokenizer: Any) -> None:
        self._wrapped = tokenizer
        direct = isinstance(tokenizer, TokenizersBackend) and not tokenizer.clean_up_tokenization_spaces
        self._decode: Callable[..., str] = tokenizer._tokenizer.decode if direct else tokenizer.decode
        self._one = cache(lambda token, skip: self._decode([token], skip_special_tokens=skip))

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        if len(ids) == 1:
            return self._one(ids[0], skip_special_tokens)
        return self._decode(ids, skip_special_tokens=skip_special_tokens)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)


@cache
def speller(tokenizer: Any) -> Speller:
    return Speller(tokenizer)


def context_of(prompt_ids: list[int], tokenizer: Any, skip_special_tokens: bool) -> list[int]:
    """As much of a prompt as decides how its first sampled token is spelled. Each sample would decode all of it."""
    tail = prompt_ids[-_CONTEXT_TOKENS:]
    return tail if _is_whole(speller(tokenizer), skip_special_tokens, tail) else prompt_ids


def feed(detokenizer: Any, tokenizer: Any, prompt_ids: list[int], ids: list[int], on_stop_token: bool) -> None:
    """As `detokenizer.update`, which takes a token at a time. Only the last can be a stop: engines end there."""
    if isinstance(detokenizer, FastIncrementalDetokenizer) and detokenizer.spaces_between_special_tokens:
        is_whole = partial(_is_whole, speller(tokenizer), detokenizer.skip_special_tokens)
        # A run that ended inside a character would be held back, all of it.
        if end := next((end for end in range(len(ids) - 1, 2, -1) if is_whole(ids[end - 1 : end])), 0):
            run, ids = ids[:end], ids[end:]
            text = None if detokenizer.token_ids else _skip_first_run(detokenizer, prompt_ids, run)
            detokenizer.output_text += text or detokenizer.decode_next(run)
            detokenizer.token_ids.extend(run)
    detokenizer.update(ids, on_stop_token)


def _skip_first_run(detokenizer: Any, prompt_ids: list[int], run: list[int]) -> str | None:
    """Gives its text, and restarts the detokenizer's stream at its end. That stream would decode it three times."""
    spell = partial(detokenizer.tokenizer.decode, skip_special_tokens=detokenizer.skip_special_tokens)
    before, text = spell(prompt_ids), spell(prompt_ids + run)
    added: str = text[len(before) :]
    if not (added and text.startswith(before)) or UNFINISHED in before[-1:] + added[-1]:
        return None
    detokenizer.stream = DecodeStream(run[-1:], detokenizer.skip_special_tokens)
    return added


def _is_whole(tokenizer: Speller, skip_special_tokens: bool, ids: list[int]) -> bool:
    text = tokenizer.decode(ids, skip_special_tokens)
    return bool(text) and not text.endswith(UNFINISHED)
