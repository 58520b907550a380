"""An export of more than one shard, which only a model of some size would reach."""

import io
import tarfile
import tempfile

import torch
from transformers import AutoModelForCausalLM

from rollfleet_runtime.weights import export
from rollfleet_runtime.weights.host_copy import HostCopy
from rollfleet_runtime.weights.store import Store


def test_a_model_of_several_shards_loads(bare, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_SHARD_BYTES", 200_000)
    store, output = Store(str(tmp_path / "weights")), io.BytesIO()
    with tempfile.TemporaryFile() as file:
        copy = HostCopy(store.identity().catalog, file.fileno())
    copy.load(checkpoint)
    export.write_checkpoint(store, store.identity(), copy, None, tmp_path, output)
    with tarfile.open(fileobj=io.BytesIO(output.getvalue())) as archive:
        archive.extractall(tmp_path / "out", filter="data")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2
    loaded, expected = (AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (tmp_path / "out", checkpoint))
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
