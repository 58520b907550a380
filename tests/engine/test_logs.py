import io
import json
import logging

import pytest
from tqdm import tqdm

from rollfleet import InvalidRequestError
from rollfleet_runtime.engine import releases
from rollfleet_runtime.fleet.ray_logs import relay
from rollfleet_runtime.logs import configure_logging


def test_an_engines_output_becomes_records_that_name_it(caplog):
    failure = {"levelname": "ERROR", "name": "vllm.core", "message": "100% dead", "exc_info": "Traceback\nValueError"}
    relay({"actor_name": "policy-3", "is_err": True, "lines": [json.dumps(failure), "Segfault", "", "  at 0x1", "[1]"]})
    assert [(each.engine, each.name, each.levelno, each.getMessage()) for each in caplog.records] == [
        ("policy-3", "vllm.core", logging.ERROR, "policy-3: 100% dead\nTraceback\nValueError"),
        ("policy-3", "output", logging.WARNING, "policy-3: Segfault\n  at 0x1\n[1]"),
    ]


def test_vllms_false_alarms_are_left_out(caplog):
    alarms = ["Linear: Failed to load weights", "Triton kernel JIT compilation during inference: _edit_other."]
    false = ["RotaryEmbedding: Failed to load weights", "Triton kernel JIT compilation during inference: _edit."]
    false += ["ParallelLMHead: Failed to load weights"]
    lines = [json.dumps({"levelname": "WARNING", "name": "vllm.any", "message": each}) for each in false + alarms]
    relay({"actor_name": "policy-0", "is_err": True, "lines": lines})
    assert caplog.messages == [f"policy-0: {each}" for each in alarms]


def test_the_warmups_progress_bar_is_left_out_but_not_what_interrupts_it(caplog):
    printed = io.StringIO()
    with tqdm(total=2, desc="JIT kernel warmup (7 compile keys)", file=printed, mininterval=0, disable=False) as bar:
        bar.update()
        print("Segfault", file=printed)
        bar.update()
    relay({"actor_name": "policy-0", "is_err": True, "lines": printed.getvalue().split("\n")})
    assert caplog.messages == ["policy-0: Segfault"]


def test_an_unknown_log_format_is_refused(monkeypatch):
    monkeypatch.setenv("ROLLFLEET_LOG_FORMAT", "xml")
    with pytest.raises(InvalidRequestError, match="text or json"):
        configure_logging()


def test_only_an_untested_vllm_release_is_named(caplog, monkeypatch):
    releases.warn_if_untested("cpu")
    assert caplog.messages == []
    monkeypatch.setitem(releases.TESTED, "cpu", ("0.3", "0.30"))
    releases.warn_if_untested("cpu")
    assert caplog.messages == [
        "vLLM 0.32.0 has not been tested with Rollfleet on a CPU. If the engine fails, install vLLM 0.30."
    ]
