"""Sampling arguments. They have vLLM's names, and no default comes from the model's files."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rollfleet.wire.limits import MAX_SAMPLES_PER_GROUP

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Text = Annotated[str, Meta(min_length=1)]


class StructuredOutputs(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES_PER_GROUP)] = 1
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    min_tokens: _Count = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=0, lt=2**63 - MAX_SAMPLES_PER_GROUP)] | None = None
    stop: _Text | list[_Text] | None = None
    stop_token_ids: list[TokenId] | None = None
    ignore_eos: bool = False
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e4)] = 1.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    allowed_token_ids: list[TokenId] | None = None
    bad_words: list[_Text] | None = None
    structured_outputs: StructuredOutputs | None = None
    reasoning_ended: bool | None = None
    logprobs: _Count | None = None
    prompt_logprobs: _Count | None = None
    routed_experts: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")

    @property
    def can_continue(self) -> bool:
        """Whether a sample goes on unchanged when its tokens so far become part of the prompt."""
        return not (
            self.seed is not None
            or self.presence_penalty
            or self.frequency_penalty
            or self.bad_words
            or self.structured_outputs
            or self.prompt_logprobs is not None
            or self.routed_experts
        )
