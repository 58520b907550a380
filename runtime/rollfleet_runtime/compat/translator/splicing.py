"""Keeps a session's sampled tokens in its next prompt.

An agent sends back text, and encoding that text need not give the tokens that were sampled.
"""

import asyncio
from array import array
from collections.abc import Callable
from typing import Any

from rollfleet_runtime.compat.translator.spelling import context_of, speller


class Splicer:
    """For one turn. `histories` are the token ids that it may go on from."""

    def __init__(self, histories: list[bytes]) -> None:
        self._histories = sorted(histories, key=len, reverse=True)
        self._spelled: dict[bytes, str] = {}

    def from_text(self, tokenizer: Any, text: str) -> list[int] | None:
        """Tokens that spell exactly `text`, and begin with the longest history that they can."""
        spell = speller(tokenizer).decode
        for packed in self._histories:
            history = array("i", packed).tolist()
            said = self._spelled[packed] = self._spelled.get(packed) or spell(history)
            if text.startswith(said):
                added: list[int] = tokenizer.encode(rest := text[len(said) :], add_special_tokens=False)
                context = context_of(history, tokenizer, skip_special_tokens=False)
                if spell(context + added) == spell(context) + rest:
                    return history + added
        return None

    def from_tokens(self, tokenizer: Any, ids: list[int]) -> list[int]:
        """For a prompt whose tokens do not spell its text, as when a tokenizer normalises it or adds to it."""
        if array("i", ids).tobytes().startswith(tuple(self._histories)):
            return ids
        return self.from_text(tokenizer, speller(tokenizer).decode(ids)) or ids


def splice_before_tokenizing(renderer: Any, current_splicer: Callable[[], Splicer | None]) -> None:
    """So that a turn costs the tokenizer only its new text, and not the whole conversation."""
    tokenize = renderer.tokenize_prompt_async

    async def splice_or_tokenize(prompt: dict[str, Any], params: Any) -> Any:
        as_written = params.truncate_prompt_tokens is None and not params.add_special_tokens
        if (splicer := current_splicer()) and as_written and "prompt_token_ids" not in prompt:
            # This refuses a text that is far too long.
            text = params.apply_pre_tokenization(renderer.tokenizer, prompt)["prompt"]
            if ids := await asyncio.to_thread(splicer.from_text, renderer.tokenizer, text):
                prompt = prompt | {"prompt_token_ids": ids}
        return await tokenize(prompt, params)

    renderer.tokenize_prompt_async = splice_or_tokenize
