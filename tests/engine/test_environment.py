import os
from types import SimpleNamespace

from rollfleet_runtime.engine.environment import prepare_environment


def test_an_inherited_variable_cannot_make_an_engine_load_pickles(monkeypatch):
    monkeypatch.setattr(os, "environ", {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "OTHER": "kept"})
    prepare_environment(SimpleNamespace(device="gpu", hosts=1), [], "127.0.0.1")
    assert ("VLLM_ALLOW_INSECURE_SERIALIZATION" in os.environ, os.environ["OTHER"]) == (False, "kept")
