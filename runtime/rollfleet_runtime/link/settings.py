"""What an engine is started with, and what it reports once it runs."""

from typing import Any, Literal

import msgspec
import numpy as np

from rollfleet.errors import InvalidRequestError
from rollfleet.wire.sampling import Sampling

Device = Literal["gpu", "cpu"]


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    model: str
    device: Device
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    hosts: int = 1
    cpu_threads: int = 1
    engine_args: dict[str, Any] = {}
    policy: bool = False
    model_revision: str | None = None
    lora_rank: int | None = None
    on_weight_update: str = "recompute"

    @property
    def ranks_per_host(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size // self.hosts


class Rendezvous(msgspec.Struct, frozen=True):
    """Where the hosts of one engine meet, and the seed that they share."""

    address: str
    port: int
    seed: int


class ModelLimits(msgspec.Struct, frozen=True):
    vocabulary: int
    max_model_len: int

    def check(self, prompt_ids: bytes, sampling: Sampling | None) -> None:
        """Refuse what would fail in the model, where it would take the engine with it."""
        if not prompt_ids:
            raise InvalidRequestError("it is empty.")
        if len(prompt_ids) % 4:
            raise InvalidRequestError("its token ids are not whole 32-bit integers.")
        ids = np.frombuffer(prompt_ids, "<u4")
        needed = len(ids) + (max(1, sampling.min_tokens) if sampling else 0)
        if needed > self.max_model_len:
            raise InvalidRequestError(
                f"it is too long: with {len(ids)} tokens it needs {needed} positions, "
                f"and max_model_len is {self.max_model_len}."
            )
        named = [int(ids.max())]
        if sampling:
            named += [*(sampling.stop_token_ids or ()), *(sampling.allowed_token_ids or ())]
        if max(named) >= self.vocabulary:
            raise InvalidRequestError(f"token id {max(named)} is outside the vocabulary of {self.vocabulary}.")


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    address: str
    port: int
    secret: bytes
    pid: int
    max_num_seqs: int
    limits: ModelLimits
    kv_cache_tokens: int = 0
