"""All of the receiver that needs no GPU."""

import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch

from rollfleet.errors import InvalidRequestError, WeightsError
from rollfleet_runtime.engine.broadcasts import meet_trainer, require_nccl
from rollfleet_runtime.nccl.incoming import Incoming
from rollfleet_runtime.nccl.messages import InitInfo
from rollfleet_runtime.nccl.receiver import Receiver
from rollfleet_runtime.nccl.routes import own_address


def test_each_batch_is_read_before_its_memory_is_used_again():
    incoming = Incoming(lambda tensors: {name: tensor.item() for name, tensor in tensors})
    buffer = torch.zeros(1)
    for value in range(50):
        incoming.add([(f"{value}", buffer.fill_(value))])
    assert incoming.finish() == {f"{value}": value for value in range(50)}


def test_after_a_refusal_the_broadcast_is_still_received():
    def refuse(tensors):
        raise WeightsError(f"{next(tensors)[0]} is unknown")

    incoming = Incoming(refuse)
    for name in "abc":
        incoming.add([(name, torch.ones(1))])
    with pytest.raises(WeightsError, match="a is unknown"):
        incoming.finish()


def test_an_abandoned_update_is_not_published():
    published = []
    incoming = Incoming(lambda tensors: published.append(dict(tensors)))
    incoming.add([("a", torch.ones(1))])
    incoming.abandon()
    assert published == []


@pytest.mark.parametrize(
    ("named", "caller", "allowed"),
    [
        ("192.0.2.7", "192.0.2.7", "192.0.2.7"),
        ("localhost", "127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.1", "127.0.0.2"),
        ("192.0.2.8", "192.0.2.7", None),
        ("127.0.0.1", "192.0.2.7", None),
        ("192.0.2.8", "127.0.0.1", None),
        ("trainer.invalid", "127.0.0.1", None),
    ],
)
def test_a_trainer_may_name_only_its_own_address(named, caller, allowed):
    if allowed:
        assert own_address(named, caller) == allowed
    else:
        with pytest.raises(InvalidRequestError, match="own IP address"):
            own_address(named, caller)


def meet(sent, patience_s=60):
    """Sends an object as vLLM's trainer side sends NCCL's id."""
    from vllm.distributed.utils import StatelessProcessGroup

    def trainer():
        group = StatelessProcessGroup.create("127.0.0.1", port, 0, 2, listen_socket=listener)
        if sent is not None:
            group.broadcast_obj(sent, src=0)
        return group

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    with ThreadPoolExecutor(1) as thread:
        group = thread.submit(trainer)
        unique_id = meet_trainer(InitInfo("127.0.0.1", port, rank_offset=1, world_size=2), patience_s)[1]
        assert group.result()
    return unique_id


def test_the_id_is_read_from_vllms_rendezvous():
    from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId

    assert meet(ncclUniqueId.from_buffer_copy(bytes(range(128)))) == bytes(range(128))


def test_a_trainer_that_sends_no_id_is_answered():
    """As vLLM's does when it cannot load NCCL. It raises its own error only after that answer."""
    with pytest.raises(InvalidRequestError, match="load its NCCL"):
        meet(None, patience_s=1)


def test_a_library_that_lacks_what_vllm_needs_is_named(monkeypatch):
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", "libm.so.6")
    with pytest.raises(InvalidRequestError, match=r"undefined symbol: nccl.*2\.29\.7"):
        require_nccl()


def test_a_receiver_that_stalls_prints_where(capfd):
    receiver = Receiver("http://127.0.0.1", "token")
    receiver.start = lambda: time.sleep(0.2)
    receiver.run(0.05, "start")
    assert "in <lambda>" in capfd.readouterr().err


def test_a_trainers_pickle_is_never_loaded(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "loaded",)

    with pytest.raises(InvalidRequestError, match="did not give an NCCL id"):
        meet(Touches())
    assert not (tmp_path / "loaded").exists()
    pickle.loads(pickle.dumps(Touches()))
    assert (tmp_path / "loaded").exists()


def test_what_vllms_trainer_sends_is_understood():
    from vllm.distributed.weight_transfer.nccl_common import NCCLWeightTransferInitInfo, worker_init_payload

    sent = NCCLWeightTransferInitInfo(
        master_address="127.0.0.1", master_port=1, rank_offset=1, world_size=2, packed=True
    )
    understood = msgspec.convert(worker_init_payload(sent), InitInfo)
    assert (understood.packed, understood.packed_buffer_size_bytes) == (True, sent.packed_buffer_size_bytes)
