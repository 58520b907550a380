"""What is stored outlives a gateway, stays bounded, and can be got back."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from s3fs import S3FileSystem
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from rollfleet import InvalidRequestError, RollfleetError, StoreError, WeightsError
from rollfleet.cli import app
from rollfleet.weights import api
from rollfleet_runtime.weights import history
from rollfleet_runtime.weights.files import Files
from tests.support.architectures import save_checkpoint
from tests.support.minio import BUCKET, minio_server
from tests.weights.bare import TOKEN, BareEngine, bare_fleet
from tests.weights.test_publishing import NORM, assert_serves, weights


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """A bucket of a real MinIO server."""
    with minio_server(tmp_path) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        S3FileSystem.clear_instance_cache()
        yield f"{BUCKET}/run"


def command(fleet, *words):
    result = CliRunner().invoke(app, [*map(str, words), "--url", fleet.url, "--token", TOKEN])
    return result.exit_code, result.output


def stepped(tensors, step):
    return tensors | {NORM: tensors[NORM] + step}


def test_a_store_on_s3_resumes_and_rolls_back(checkpoint, tmp_path, bucket):
    store = {"url": bucket, "keepVersions": 2}
    with bare_fleet(checkpoint, tmp_path / "first", weightStore=store) as fleet:
        publish = fleet.trainer()
        for seed in (1, 2, 3):
            publish(weights(seed))
    with bare_fleet(checkpoint, tmp_path / "second", weightStore=store) as fleet:
        assert_serves(fleet, weights(3), 3)
        assert command(fleet, "rollback", 2) == (0, "Published version 4, with the weights of version 2.\n")
        assert_serves(fleet, weights(2), 4)
        assert not Files(bucket).create("versions/000000000004.json", b"another writer's")
    assert not list(tmp_path.glob("[fs]*/weights"))


def test_two_fleets_cannot_overwrite_each_others_versions(checkpoint, tmp_path):
    with bare_fleet(checkpoint, tmp_path) as first, bare_fleet(checkpoint, tmp_path) as second:
        first.trainer()(weights(1))
        with pytest.raises(StoreError, match="another fleet"):
            second.trainer()(weights(2))
        assert first.add_engine().holds(weights(1))


def test_a_folder_is_published_exported_and_rolled_back(bare, checkpoint, tmp_path):
    trained = save_checkpoint("dense", tmp_path / "trained", seed=7)
    assert command(bare, "publish", trained) == (0, "Published version 1.\n")
    assert command(bare, "rollback", 0)[0] == 0
    assert_serves(bare, weights(), 2)
    rewritten = tmp_path / "weights/uploads" / bare.service.history.versions[2].upload
    assert sorted(file.name for file in rewritten.iterdir()) == ["0", "manifest"], "small tensors share a block"
    assert command(bare, "export", 1, tmp_path / "out")[0] == 0
    loaded, expected = (AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (tmp_path / "out", trained))
    assert loaded.keys() == expected.keys()
    assert all(torch.equal(loaded[name], expected[name]) for name in expected)
    transport = bare.transport()
    with pytest.raises(InvalidRequestError, match="not an empty folder"):
        transport.run(api.export(transport, 1, tmp_path / "out"))
    with pytest.raises(WeightsError, match="version 9 does not exist"):
        transport.run(api.export(transport, 9, tmp_path / "none"))
    assert not (tmp_path / "none").exists()


def test_clean_up_spares_what_a_slow_engine_reads_and_then_bounds_the_store(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "LONGEST_CHAIN", 5)
    base, slow, release = weights(), BareEngine(checkpoint), asyncio.Event()
    with bare_fleet(checkpoint, tmp_path, weightStore={"keepVersions": 2}) as fleet, ThreadPoolExecutor() as threads:
        publish, kept = fleet.trainer(), fleet.service.history
        for step in (1, 2):
            publish(stepped(base, step))
        first, waiting = tmp_path / "weights/uploads" / kept.versions[1].upload, []
        slow.before["replay"] = lambda: waiting.append(True) or release.wait()
        admitted = threads.submit(fleet.add_engine, slow)
        fleet.wait_until(lambda: waiting)
        for step in range(3, 8):
            publish(stepped(base, step))
        fleet.wait_until(lambda: 1 not in kept.versions)
        assert first.exists()
        fleet.call(release.set)
        admitted.result()
        publish(stepped(base, 8))
        assert_serves(fleet, stepped(base, 8), 8)
        fleet.wait_until(lambda: not first.exists())
    with bare_fleet(checkpoint, tmp_path) as reopened:
        assert_serves(reopened, stepped(base, 8), 8)
        assert reopened.engines[0].steps <= 4


def test_a_damaged_store_is_never_served_and_a_publish_mends_it(checkpoint, tmp_path):
    with bare_fleet(checkpoint, tmp_path) as fleet:
        publish = fleet.trainer()
        publish(weights(1))
        fleet.engines.clear()
        block = next(tmp_path.glob("weights/uploads/*/0-0"))
        block.write_bytes(block.read_bytes()[::-1])
        with pytest.raises(AssertionError):
            fleet.add_engine()
        assert publish(weights(2)) == 2
        assert fleet.add_engine().holds(weights(2))


def test_a_file_that_the_store_has_lost_is_named(bare, tmp_path):
    bare.trainer()(weights(1))
    next(tmp_path.glob("weights/uploads/*/0-0")).unlink()
    with pytest.raises(RollfleetError, match="the weight store has no file 0-0 in upload"):
        bare.add_engine()


def listing(folder):
    return {path: path.read_bytes() for path in folder.glob("weights/**/*") if path.is_file()}


def test_the_store_of_another_model_is_refused_and_left_alone(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    with bare_fleet(model, tmp_path) as fleet:
        fleet.trainer()(weights(1))
    before = listing(tmp_path)
    with pytest.raises(StoreError, match="belongs to"), bare_fleet(checkpoint, tmp_path):
        pass
    save_checkpoint("dense", model, seed=9)
    with pytest.raises(StoreError, match="knows as version 0"), bare_fleet(model, tmp_path):
        pass
    assert listing(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("store.json", json.dumps({"format": 2}), "has format 2"),
        ("store.json", "{", "store.json in the weight store is damaged"),
        ("uploads/photo.jpg", "", "has uploads/ but no store.json"),
    ],
)
def test_a_folder_that_is_not_our_store_is_refused(checkpoint, tmp_path, name, content, message):
    file = tmp_path / "weights" / name
    file.parent.mkdir(parents=True)
    file.write_text(content)
    with pytest.raises(StoreError, match=message), bare_fleet(checkpoint, tmp_path):
        pass
    assert listing(tmp_path) == {file: content.encode()}


def test_a_store_of_format_1_opens_whole(tmp_path, monkeypatch):
    """The folder holds a whole version and a delta as they were first written. Never regenerate it."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "kept"))
    with bare_fleet(Path("model"), Path()) as fleet:
        assert_serves(fleet, load_file("version-2.safetensors"), 2)
