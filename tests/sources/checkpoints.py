"""What a source should yield: the tensors that transformers itself saves."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from rollfleet.weights.sources import open_source


def saved(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, **options)
        return {name: tensor.clone() for name, tensor in load_file(next(Path(folder).glob("*.safetensors"))).items()}


def specs(tensors):
    return {name: SimpleNamespace(shape=tuple(tensor.shape)) for name, tensor in tensors.items()}


def collect(source):
    pairs = [(name, tensor.clone()) for name, tensor in source.tensors()]
    assert len(dict(pairs)) == len(pairs), "a tensor came twice"
    return dict(pairs)


def read(obj, served, config=None):
    return collect(open_source(obj, specs(served), adapters=False, config=config))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def served_config(model):
    return model.config.to_dict() | {"architectures": [type(model).__name__]}
