"""Uploads that no honest client sends."""

import errno

import msgspec
import numpy as np
import pytest

from rollfleet import StoreError, WeightsError
from rollfleet.errors import StaleBaseError
from rollfleet.weights import api, codec
from rollfleet.wire.weights import MAX_BLOCK_BYTES, MAX_UPDATE_BYTES, Block, Span, Update
from rollfleet_runtime.weights import files
from tests.weights.bare import bare_fleet
from tests.weights.test_publishing import assert_serves, weights

CHANGE = codec.encode_changes(np.array([5], np.int32), np.array([1], np.uint16))
BLOCK = Block("0", len(CHANGE), (Span(0, 0, 100),), 1)


def send(fleet, blocks=(BLOCK,), payload=CHANGE, name="upload", **fields):
    transport = fleet.transport()
    served = transport.run(api.served(transport))
    update = Update(**{"base": served.version, "digests": served.digests, "blocks": list(blocks), **fields})
    for block in "01":
        transport.run(transport.request("PUT", f"/v1/weights/uploads/{name}/{block}", payload))
    return transport.run(transport.request("POST", f"/v1/weights/uploads/{name}", msgspec.json.encode(update)))


def block(**changes):
    return msgspec.structs.replace(BLOCK, **changes)


@pytest.mark.parametrize(
    ("upload", "message"),
    [
        ({}, "lm_head.weight would not match the trainer's digest"),
        ({"payload": bytes(len(CHANGE))}, "corrupt"),
        ({"payload": CHANGE[:-1]}, "does not have the"),
        ({"blocks": [block(name="absent")]}, "is missing"),
        ({"blocks": [BLOCK, BLOCK]}, "listed twice"),
        ({"blocks": [BLOCK, block(name="1", spans=(Span(0, 99, 9),))]}, "sent twice"),
        ({"blocks": [block(spans=(Span(999, 0, 100),))]}, "not served"),
        ({"blocks": [block(spans=(Span(0, 65_500, 100),))]}, "outside lm_head.weight"),
        ({"blocks": [block(spans=(Span(0, 0, 3),))]}, "outside its spans"),
        ({"blocks": [block(spans=())]}, "one word size"),
        ({"blocks": [block(changes=2**40)]}, "past the limit"),
        ({"digests": [1]}, "digest for each"),
        ({"base": None}, "every tensor whole"),
    ],
)
def test_a_bad_upload_changes_nothing(bare, upload, message):
    with pytest.raises(WeightsError, match=message):
        send(bare, **upload)
    assert_serves(bare, weights(), 0)
    assert not list(bare.state_dir.glob("weights/*/*"))
    assert bare.trainer()(weights(1)) == 1


def test_a_delta_never_lands_on_another_base(bare):
    bare.trainer()(weights(1))
    with pytest.raises(StaleBaseError):
        send(bare, base=0)


def test_with_no_engine_an_upload_is_still_verified(checkpoint, tmp_path):
    with bare_fleet(checkpoint, tmp_path) as fleet:
        fleet.engines.clear()
        with pytest.raises(WeightsError, match="would not match"):
            send(fleet)
        assert fleet.trainer()(weights(1)) == 1
        assert fleet.add_engine().holds(weights(1))


@pytest.mark.parametrize(
    ("method", "path", "body", "message"),
    [
        ("PUT", "a/b", bytes(MAX_BLOCK_BYTES + 1), "at most"),
        ("POST", "a", bytes(MAX_UPDATE_BYTES + 1), "at most"),
        ("PUT", "a/manifest", b"{}", "cannot be added"),
        ("POST", "a", b"\xff", "malformed"),
        ("POST", "a", b'{"blocks": [["../x", 1, [], null]]}', "malformed"),
        ("POST", "a", b'{"adapter": {"config": {"a": ' + b"[" * 100_000, "malformed"),
    ],
    ids=["huge block", "huge update", "reserved name", "not JSON", "path", "deep"],
)
def test_a_bad_request_is_refused(bare, method, path, body, message):
    transport = bare.transport()
    with pytest.raises(WeightsError, match=message):
        transport.run(transport.request(method, f"/v1/weights/uploads/{path}", body))


def test_an_upload_cannot_outgrow_its_model(bare):
    transport = bare.transport()
    with pytest.raises(WeightsError, match="past the limit"):
        for name in "ab":
            transport.run(transport.request("PUT", f"/v1/weights/uploads/big/{name}", bytes(MAX_BLOCK_BYTES)))


def test_a_repeated_commit_is_one_version_and_its_files_cannot_change(bare):
    bare.trainer()(weights(1))
    transport, path = bare.transport(), f"/v1/weights/uploads/{bare.service.history.versions[1].upload}"
    assert msgspec.json.decode(transport.run(transport.request("POST", path, b"{}")))["version"] == 1
    with pytest.raises(WeightsError, match="cannot be added"):
        transport.run(transport.request("PUT", f"{path}/0-0", b"other"))
    transport.run(transport.request("DELETE", path))
    assert bare.add_engine().holds(weights(1))


def test_what_a_killed_trainer_left_is_swept_up(bare):
    transport = bare.transport()
    transport.run(transport.request("PUT", "/v1/weights/uploads/orphan/0", CHANGE))
    assert bare.trainer()(weights(1)) == 1
    bare.run(bare.service.uploads.sweep(idle=0))
    assert [folder.name for folder in bare.state_dir.glob("weights/uploads/*")] == [
        bare.service.history.versions[1].upload
    ]


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("failing", ["0-0", "manifest", "000000000002.json"])
def test_a_full_store_leaves_the_old_version_serving(checkpoint, tmp_path, monkeypatch, failing, landed):
    create = files._create_synced

    def create_until_full(path, *args):
        if path.name == failing:
            if landed:
                path.unlink(missing_ok=True)
                create(path, *args)
            raise OSError(errno.ENOSPC, "No space left on device")
        create(path, *args)

    with bare_fleet(checkpoint, tmp_path) as fleet:
        publish = fleet.trainer()
        publish(weights(1))
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left"):
            patch.setattr(files, "_create_synced", create_until_full)
            publish(weights(2))
        assert_serves(fleet, weights(1), 1)
        assert publish(weights(3)) == 2
    with bare_fleet(checkpoint, tmp_path) as reopened:
        assert_serves(reopened, weights(3), 2)
