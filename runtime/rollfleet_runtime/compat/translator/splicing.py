"""Keeps a session's sampled tokens in its next prompt.

An agent sends back text, and encoding that text need not give the tokens that were sampled.
"""

from typing import Any


def splice(tokenizer: Any, histories: list[list[int]], rendered: list[int]) -> list[int]:
    """Tokens that spell exactly what `rendered` does, and begin with the longest history that they can."""

    def spell(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    text = None
    for history in sorted(histories, key=len, reverse=True):
        if rendered[: len(history)] == history:
            return rendered
        text = text or spell(rendered)
        if text.startswith(said := spell(history)):
            spliced: list[int] = history + tokenizer.encode(text[len(said) :], add_special_tokens=False)
            if spell(spliced) == text:
                return spliced
    return rendered
