"""Decodes the steps of vLLM's core with their logprobs in one array, as vLLM 0.36 sends them.

Earlier releases send three arrays for each token, and decode each of them in Python. That took most of an actor's CPU.
"""

from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder


class _Array(msgspec.Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, int]
    inline: msgspec.msgpack.Ext


class _Rows(msgspec.Struct, array_like=True, gc=False):
    ids: _Array
    logprobs: _Array


class _Output(EngineCoreOutput):  # type: ignore[misc]
    new_logprobs: _Rows | None = None


class _Step(EngineCoreOutputs):  # type: ignore[misc]
    outputs: list[_Output] = []  # noqa: RUF012
    packed_logprobs: LogprobsLists | None = None


class StepDecoder:
    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._lean = MsgpackDecoder(_Step)

    def decode(self, frames: list[Any]) -> Any:
        # Large arrays come in frames of their own.
        if len(frames) > 1:
            return self._stock.decode(frames)
        step = self._lean.decode(frames)
        if given := [output.new_logprobs for output in step.outputs if output.new_logprobs]:
            counts = [output.new_logprobs.ids.shape[0] if output.new_logprobs else 0 for output in step.outputs]
            ids, logprobs = _joined([rows.ids for rows in given]), _joined([rows.logprobs for rows in given])
            step.packed_logprobs = LogprobsLists(ids, logprobs, None, list(accumulate(counts, initial=0)))
        return step


def pack_logprobs(core: Any) -> None:
    """Call it before the first call to `core`, which starts its reader."""
    if "packed_logprobs" not in EngineCoreOutputs.__struct_fields__:
        core.decoder = StepDecoder(core.decoder)


def _joined(arrays: list[_Array]) -> NDArray[Any]:
    """The rows of one step are all equally wide."""
    data = b"".join([each.inline.data for each in arrays])
    return np.frombuffer(data, arrays[0].dtype).reshape(-1, arrays[0].shape[1])
