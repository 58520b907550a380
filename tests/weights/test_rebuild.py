"""Jobs on a model of several parts, which only one of some size would have."""

import io
import tarfile
from functools import partial

import msgspec
import pytest
import torch
from transformers import AutoModelForCausalLM

from rollfleet import StoreError, UnavailableError, WeightsError
from rollfleet.weights import api
from rollfleet_runtime.weights import job, rebuild
from rollfleet_runtime.weights.jobs import Export, Job, Rewrite, Verify
from rollfleet_runtime.weights.store import Store
from tests.support.architectures import build_model, perturb
from tests.weights.bare import BareEngine


class Stored:
    """Three versions, whose blocks each reach into several parts."""

    def __init__(self, fleet, folder):
        self.model, publish = build_model("dense", dtype=torch.bfloat16), fleet.trainer()
        for seed, fraction in enumerate([0.05, 1, 0.01]):
            publish(perturb(self.model, seed, fraction))
        self.steps = [fleet.service.history.versions[version] for version in (1, 2, 3)]
        self.store, self._folder = Store(str(folder / "weights")), folder

    def run(self, task, steps=slice(None)):
        order = Job(str(self._folder / "weights"), str(self._folder / "jobs"), self.steps[steps], task)
        job.run(order, output := io.BytesIO())
        return output.getvalue()

    def spoil_digest(self, step, place):
        manifest = self.store.manifest(self.steps[step].upload)
        digests = [digest ^ (at == place) for at, digest in enumerate(manifest.digests)]
        self.store.set_manifest(self.steps[step].upload, msgspec.structs.replace(manifest, digests=digests))


@pytest.fixture
def stored(bare, tmp_path, monkeypatch):
    monkeypatch.setattr(rebuild, "_PART_BYTES", 100_000)
    return Stored(bare, tmp_path)


def test_an_export_loads(stored, tmp_path):
    with tarfile.open(fileobj=io.BytesIO(stored.run(Export()))) as archive:
        archive.extractall(tmp_path / "out", filter="data")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 4
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), stored.model.state_dict(), rtol=0, atol=0)


def test_a_snapshot_gives_an_engine_its_version(stored, checkpoint):
    stored.run(Rewrite("snapshot"))
    stored.run(Verify("snapshot", whole=True), steps=slice(0))
    engine = BareEngine(checkpoint)
    engine.replica.replay(stored.store.manifest("snapshot").blocks, partial(stored.store.block, "snapshot"))
    assert engine.holds(stored.model.state_dict())


def test_every_tensor_of_every_part_is_proved(stored):
    stored.run(Verify(stored.steps[2].upload, whole=False), steps=slice(2))
    for place, spec in enumerate(stored.store.identity().catalog.tensors):
        stored.spoil_digest(2, place)
        with pytest.raises(WeightsError, match=spec.name):
            stored.run(Verify(stored.steps[2].upload, whole=False), steps=slice(2))
        with pytest.raises(StoreError, match=f"damaged.*{spec.name}"):
            stored.run(Export())
        stored.spoil_digest(2, place)


def test_an_export_that_fails_part_way_leaves_nothing(stored, bare, tmp_path, monkeypatch, caplog):
    async def damaged(version):
        yield stored.run(Export())[:300_000]
        raise StoreError("the store is damaged")

    monkeypatch.setattr(bare.service, "export", damaged)
    transport = bare.transport()
    with pytest.raises(UnavailableError, match="cut off"):
        transport.run(api.export(transport, 3, tmp_path / "out"))
    assert not list(tmp_path.glob("*out*")) + list(tmp_path.glob(".export-*"))
    assert "the store is damaged" in caplog.text
