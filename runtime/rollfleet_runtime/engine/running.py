"""One sample while this engine runs it: its tokens so far, and the `Completion` that they become."""

import math
from array import array
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from rollfleet.errors import SampleError
from rollfleet.wire.samples import Array, Completion, Tokens
from rollfleet.wire.sampling import Sampling
from rollfleet_runtime.link.messages import Leg


class StopChecker(Protocol):
    """vLLM's incremental detokenizer."""

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None: ...
    def num_output_tokens(self) -> int: ...
    def get_next_output_text(self, finished: bool, delta: bool) -> str: ...


class Running:
    def __init__(self, leg: Leg, sampling: Sampling, movable: bool, limit: int, stops: StopChecker | None) -> None:
        prefix = leg.prefix or Tokens()
        self.ticket = leg.ticket
        self.sampling = sampling
        self.movable = movable
        self.limit = limit
        self.ids = array("i", prefix.ids)
        self.began_at = self.reported = len(self.ids)
        self.streams = False
        self.stop_string: str | None = None
        self._logprobs = array("f", prefix.logprobs)
        self.versions = array("i", prefix.versions)
        self._top = sampling.logprobs or 0
        self._top_ids = array("i", prefix.top_ids)
        self._top_logprobs = array("f", prefix.top_logprobs)
        # One for each token. A prefix is never cut, so all of its masks can stand at its last.
        self._masks = [b""] * (len(prefix) - 1) + [prefix.masks] if prefix else []
        self._experts: list[NDArray[Any]] = []
        self._extras: dict[str, Array] = {}
        self._stops = stops
        self._past_the_stop = 0
        if stops is not None and self.ids:
            stops.update(self.ids.tolist(), False)

    def extend(self, new_ids: list[int], rows: Any, version: int, ends_on_stop_token: bool, row: int = 0) -> None:
        """Add one step's tokens. From `row` on, each of `rows` holds the sampled token, then the likeliest ones."""
        if self._stops is not None:
            self.stop_string = self._stops.update(new_ids, ends_on_stop_token)
            kept = self._stops.num_output_tokens() - len(self.ids)
            new_ids, self._past_the_stop = new_ids[:kept], len(new_ids) - kept
        logprobs = rows.logprobs
        for token in new_ids:
            logprob = logprobs.item(row, 0)
            if not math.isfinite(logprob):
                raise SampleError(f"token {len(self.ids)} of a sample has a logprob of {logprob} at version {version}.")
            self.ids.append(token)
            self._logprobs.append(logprob)
            self.versions.append(version)
            if self._top:
                self._top_ids.extend(rows.logprob_token_ids[row, 1 : self._top + 1].tolist())
                self._top_logprobs.extend(logprobs[row, 1 : self._top + 1].tolist())
            row += 1

    def note_masks(self, masks: list[list[int]]) -> None:
        """Those of the step just added. A stop string may have cut it short."""
        self._masks += [array("i", [*ids, -1]).tobytes() for ids in masks[: len(self.ids) - len(self._masks)]]

    def note_prompt_logprobs(self, ids: NDArray[Any], logprobs: NDArray[Any], ranks: NDArray[Any]) -> None:
        if np.isnan(logprobs).any():
            raise SampleError("a prompt token has a logprob of nan.")
        width = 1 + (self.sampling.prompt_logprobs or 0)
        self._extras |= {"prompt_ids": pack(ids[:, :width]), "prompt_logprobs": pack(logprobs[:, :width])}
        self._extras["prompt_ranks"] = pack(ranks)

    def note_experts(self, experts: NDArray[Any]) -> None:
        """Those of the step just added."""
        if self.sampling.routed_experts:
            self._experts.append(experts[: len(experts) - self._past_the_stop].copy())

    def tokens(self, start: int = 0) -> Tokens:
        top = start * self._top
        return Tokens(
            self.ids[start:].tobytes(),
            self._logprobs[start:].tobytes(),
            self.versions[start:].tobytes(),
            self._top_ids[top:].tobytes(),
            self._top_logprobs[top:].tobytes(),
            b"".join(self._masks[start:]),
        )

    def is_complete(self, finish_reason: str | None) -> bool:
        """vLLM also says "length" at the end of a chunk."""
        return bool(self.stop_string) or finish_reason == "stop" or len(self.ids) >= self.limit

    def complete(self, stopped: bool, stop_token: int | None, tokenizer: Any) -> Completion:
        if self._experts:
            self._extras["routed_experts"] = pack(np.concatenate(self._experts))
        reason: Literal["stop", "length"] = "stop" if stopped or self.stop_string else "length"
        return Completion(
            self.tokens(), reason, self.stop_string or stop_token, self._text(stopped, tokenizer), **self._extras
        )

    def _text(self, ends_on_stop_token: bool, tokenizer: Any) -> str | None:
        sampling = self.sampling
        if not sampling.detokenize or tokenizer is None:
            return None
        if self._stops is not None:
            return self._stops.get_next_output_text(True, False)
        shown = self.ids[:-1] if ends_on_stop_token and not sampling.include_stop_str_in_output else self.ids
        return str(tokenizer.decode(shown.tolist(), skip_special_tokens=sampling.skip_special_tokens))


def pack(values: NDArray[Any]) -> Array:
    return Array(values.dtype.str, list(values.shape), values.tobytes())
