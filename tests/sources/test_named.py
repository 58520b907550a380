import json

import pytest
import torch

from rollfleet.errors import WeightsError
from rollfleet.weights.sources import open_source
from rollfleet.weights.sources.folder import INDEX
from tests.sources.checkpoints import assert_same, collect, read, saved, served_config, specs
from tests.support.architectures import build_model


@pytest.fixture(scope="module")
def model():
    return build_model("moe")


@pytest.fixture(scope="module")
def served(model):
    return saved(model)


@pytest.fixture
def shards(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    return tmp_path


@pytest.mark.parametrize("given_as", [dict, list, iter])
def test_checkpoint_names_pass_as_they_are(served, given_as):
    assert_same(read(given_as(served.items()), served), served)


def test_a_modules_names_are_converted_with_the_served_config(model, served):
    wrapped = torch.nn.DataParallel(torch.compile(model, backend="eager"))
    for tensors in (model.state_dict(), model.named_parameters(), wrapped.state_dict()):
        assert_same(read(tensors, served, served_config(model)), served)


def test_what_cannot_be_converted_is_left_for_the_publisher_to_refuse(model, served):
    odd = {"value_head": torch.ones(1), "model.layers.0.mlp.experts.down_proj": torch.ones(3)}
    assert_same(read(odd, served, served_config(model)), odd)
    assert_same(read(odd, served, {"architectures": ["pipeline"]}), odd)


def test_an_iterator_is_read_lazily(served):
    taken = []
    source = open_source((taken.append(name) or (name, served[name]) for name in served), specs(served), False)
    assert len(taken) == 1
    assert_same(collect(source), served)


@pytest.mark.parametrize(
    ("obj", "cause"),
    [
        (None, "cannot publish a NoneType"),
        (torch.ones(2), "cannot publish a Tensor"),
        (torch.nn.Linear(2, 2).parameters(), "pairs"),
        ({"model": {"weight": torch.ones(1)}}, "model is a dict"),
    ],
)
def test_what_is_not_weights_is_refused(obj, cause):
    with pytest.raises(WeightsError, match=cause):
        read(obj, {})


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "500KB"}, {"save_original_format": False}])
def test_a_folder_is_read_however_it_was_saved(model, served, tmp_path, options):
    model.save_pretrained(tmp_path, **options)
    assert_same(read(str(tmp_path), served, served_config(model)), served)


def test_an_index_with_a_byte_order_mark_reads_the_same(shards, served):
    (shards / INDEX).write_text((shards / INDEX).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(read(shards, served), served)


def test_a_truncated_shard_is_named(shards, served):
    shard = max(shards.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(WeightsError, match=shard.name):
        read(shards, served)


def test_an_index_cannot_lead_out_of_its_folder(shards, served):
    (shards / INDEX).write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(WeightsError, match="outside the folder"):
        read(shards, served)


def test_pickles_and_missing_folders_are_refused(tmp_path):
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(WeightsError, match="never loaded"):
        read(tmp_path, {})
    with pytest.raises(WeightsError, match="does not exist"):
        read(tmp_path / "absent", {})
