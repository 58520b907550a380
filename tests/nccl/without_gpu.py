"""Stands in for a GPU, so that vLLM's own sender and receiver can run on CPU.

NCCL's collectives go over a socket, and streams and events do nothing. Loading NCCL, making its id, the rendezvous and
the packing of tensors are all real.
"""

import hashlib
import time
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

# Of a fleet's processes, only the receiver imports this module.
_SITECUSTOMIZE = """
import sys

def on_import(event, arguments, waiting=["rollfleet_runtime.engine.broadcasts"]):
    if event == "import" and arguments[0] in waiting:
        waiting.clear()
        sys.path.append({root!r})
        from tests.nccl.without_gpu import stand_in_for_receiver
        stand_in_for_receiver()

sys.addaudithook(on_import)
"""


def fleet_environment(folder):
    """For a fleet whose receiver is to have the stand-in."""
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(root=str(Path(__file__).parents[2])))
    return {"PYTHONPATH": str(folder), "NCCL_SOCKET_IFNAME": "lo"}


def stand_in_for_receiver():
    from rollfleet_runtime.engine import broadcasts

    stand_in(pytest.MonkeyPatch())
    broadcasts.torch = _Torch()


def stand_in(monkeypatch):
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
    from vllm.distributed.weight_transfer import nccl_common, nccl_engine, packed_tensor

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    for module in (nccl_common, nccl_engine, packed_tensor):
        monkeypatch.setattr(module, "torch", _Torch())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(PyNcclCommunicator, "_init_comm", _connect)
    monkeypatch.setattr(PyNcclCommunicator, "broadcast", _broadcast)
    monkeypatch.setattr(PyNcclCommunicator, "destroy", lambda self: self.peer.close())


class _Torch:
    cuda, accelerator, Event = MagicMock(**{"device_count.return_value": 1}), MagicMock(), MagicMock()

    def __getattr__(self, name):
        return getattr(torch, name)


def _connect(self, device):
    """The two ranks meet only if they hold the same id."""
    assert self.world_size == 2
    self.device = torch.device("cpu")
    address = "\0" + hashlib.sha256(bytes(self.unique_id)).hexdigest()
    if self.rank == 0:
        with Listener(address) as listener:
            self.peer = listener.accept()
    else:
        self.peer = _dial(address)


def _dial(address):
    for _ in range(600):
        with suppress(ConnectionRefusedError):
            return Client(address)
        time.sleep(0.05)
    raise TimeoutError("No rank 0 holds this id.")


def _broadcast(self, tensor, src, stream=None):
    data = tensor.detach().view(-1).view(torch.uint8).numpy()
    if src == self.rank:
        self.peer.send_bytes(data)
    else:
        assert self.peer.recv_bytes_into(data) == data.nbytes, "NCCL would hang"
