import os

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from rollfleet.errors import InvalidRequestError, UnavailableError, WeightsError
from rollfleet.weights.handover import protocol
from rollfleet.weights.handover.buckets import shared_memory
from rollfleet.weights.handover.outbox import Outbox
from rollfleet.weights.sources import open_source
from rollfleet_runtime.handover.receiver import Door
from tests.handover.receivers import MAX_ELEMENTS, handing_over


@pytest.fixture
def pair(tmp_path):
    with handing_over(tmp_path) as pair:
        yield pair


def publish(pair, tensors):
    return pair.sender.hand_over(open_source(tensors, {}, False), "auto")()


def test_tensors_of_any_size_arrive_exactly(pair, tmp_path):
    for version in (1, 2):
        tensors = {
            "scalar": torch.tensor(0.5),
            "empty": torch.ones(0, 3),
            "many slots": torch.randn(301, 77).bfloat16(),
            "one slot": torch.randn(1024),
            "transposed": torch.randn(40, 50).T,
            "strided": torch.randn(8)[::2][:1],
            "odd bytes": torch.rand(13) > 0.5,
            "wide": torch.arange(999),
            **{f"small {index}": torch.randn(3) for index in range(300)},
        }
        assert publish(pair, tensors) == version
        torch.testing.assert_close(load_file(tmp_path / f"{version}.safetensors"), tensors, rtol=0, atol=0)
    assert len(pair.gateway.receivers) == 1


@pytest.mark.parametrize("size", [0, 1 << 20])
def test_shared_memory_cannot_be_resized_or_inherited(size):
    with os.fdopen(shared_memory(4096), "r+b") as file:
        assert not os.get_inheritable(file.fileno())
        assert len(file.read()) == protocol.SLOTS * 4096
        with pytest.raises(PermissionError):
            file.truncate(size)


def test_more_tensors_than_fit_a_message_arrive(tmp_path):
    tensors = {f"{index:0{protocol.MAX_NAME}}": torch.randn(1) for index in range(1000)}
    with handing_over(tmp_path, slot_bytes=1 << 20) as pair:
        publish(pair, tensors)
    torch.testing.assert_close(load_file(tmp_path / "1.safetensors"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [({"refused": torch.ones(1)}, "refused is not"), ({"huge": torch.ones(MAX_ELEMENTS + 1) > 0}, "huge has shape")],
)
def test_a_refusal_reaches_the_trainer_and_the_receiver_stays(pair, bad, cause):
    with pytest.raises(WeightsError, match=cause):
        publish(pair, bad | {"later": torch.ones(10_000)})
    assert publish(pair, {"a": torch.ones(1)}) == 1
    assert len(pair.gateway.receivers) == 1


def test_a_trainer_that_fails_midway_publishes_nothing_and_its_receiver_ends(pair):
    def tensors():
        yield "a", torch.ones(10_000)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        publish(pair, tensors())
    pair.gateway.receivers[0].join(30)
    assert pair.gateway.receivers[0].exitcode == 0
    assert publish(pair, {"a": torch.ones(1)}) == 1


def test_a_dead_receiver_is_replaced(pair):
    def kill():
        pair.gateway.receivers[-1].kill()
        pair.gateway.receivers[-1].join()

    def tensors():
        yield "a", torch.ones(1)
        kill()
        yield "b", torch.ones(10_000)

    with pytest.raises(UnavailableError, match="lost the receiver"):
        publish(pair, tensors())
    assert publish(pair, {"a": torch.ones(1)}) == 1
    kill()
    assert publish(pair, {"a": torch.ones(1)}) == 2


def begun(invitation):
    link = Outbox(invitation, 30).link
    link.send(protocol.Begin("auto"))
    link.receive(protocol.Want)
    return link


def test_only_the_invited_trainer_is_let_in(pair):
    invitation = pair.gateway.invite()
    with pytest.raises(UnavailableError):
        begun(msgspec.structs.replace(invitation, secret="wrong"))
    begun(invitation)


def test_a_receiver_does_not_wait_for_ever():
    with pytest.raises(UnavailableError, match="no trainer connected"):
        Door().admit(patience=0.01)


def test_a_trainer_that_cannot_see_the_socket_is_told_why():
    door = Door()
    with pytest.raises(UnavailableError, match="same pod"):
        Outbox(msgspec.structs.replace(door.invitation, socket=f"{door.invitation.socket}-absent"), 1)


@pytest.mark.parametrize(
    ("piece", "cause"),
    [
        (("a", "uint8", (8192,), 0, 8192), "outside the bucket"),
        (("a", "uint8", (4,), -256, 4), "not valid"),
        (("a", "load", (4,), 0, 4), "not valid"),
        (("a", "uint8", (4,), 0, 8), "do not add up"),
        (("a", "uint8", (8,), 0, 4), "do not add up"),
        (("a", "uint8", (1 << 39, 1 << 39), 0, 4), "larger than any"),
    ],
)
def test_a_malformed_piece_is_refused(pair, tmp_path, piece, cause):
    link = begun(pair.gateway.invite())
    link.send(protocol.Open(None))
    descriptors = []
    link.receive(protocol.Opened, descriptors)
    with pytest.raises(PermissionError):
        os.ftruncate(descriptors[0], 0)
    os.close(descriptors[0])
    link.send(protocol.Filled(0, [protocol.Piece(*piece)]))
    if cause in ("do not add up", "larger than any"):
        link.send(protocol.End())
        link.receive(protocol.Freed)
    error = link.receive(protocol.Refused).failure.error()
    assert isinstance(error, InvalidRequestError)
    assert cause in str(error)
    assert not list(tmp_path.iterdir())


def test_a_gpu_that_the_receiver_cannot_see_is_named(pair):
    link = begun(pair.gateway.invite())
    link.send(protocol.Open("absent"))
    assert "GPU absent" in link.receive(protocol.Refused).failure.message
