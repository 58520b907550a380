"""Has vLLM's core send a step's logprobs in one array, as vLLM 0.36 does by itself.

Earlier releases send three arrays for each token, and both ends handle each of them in Python.
"""

from itertools import accumulate
from typing import Any

import numpy as np
from msgspec.structs import astuple
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine import core as core_module
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

_PACKED_BY_VLLM = "packed_logprobs" in EngineCoreOutputs.__struct_fields__
_NO_RANKS = np.empty(0)


class PackedStep(EngineCoreOutputs):  # type: ignore[misc]
    packed_logprobs: LogprobsLists | None = None


class PackingEncoder(MsgpackEncoder):  # type: ignore[misc]
    def encode_into(self, step: Any, buffer: bytearray) -> Any:
        return super().encode_into(PackedStep(*astuple(step), _take_logprobs(step.outputs)), buffer)


def send_packed() -> None:
    """In the core's process, before it starts."""
    if not _PACKED_BY_VLLM:
        core_module.MsgpackEncoder = PackingEncoder


def receive_packed(core: Any) -> None:
    """Call it before the first call to `core`, which starts its reader."""
    if not _PACKED_BY_VLLM:
        core.decoder = MsgpackDecoder(PackedStep)


def _take_logprobs(outputs: list[Any]) -> LogprobsLists | None:
    """The rows of one step are all equally wide."""
    ids, logprobs, counts = [], [], []
    for output in outputs:
        rows, output.new_logprobs = output.new_logprobs, None
        counts.append(len(rows.logprobs) if rows else 0)
        if rows:
            ids.append(rows.logprob_token_ids)
            logprobs.append(rows.logprobs)
    if not ids:
        return None
    return LogprobsLists(np.concatenate(ids), np.concatenate(logprobs), _NO_RANKS, list(accumulate(counts, initial=0)))
