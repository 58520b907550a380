"""The order of a commit inside vLLM's core."""

import queue
from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from rollfleet_runtime.engine.weights.core import _commit_weights


def core_with_a_step_in_flight(paused=False):
    core = Mock(input_queue=queue.Queue())
    core.is_scheduler_paused.return_value = paused
    core.pause_scheduler.return_value = Future()
    return core


def test_the_swap_waits_for_the_pause_and_then_wakes_the_core():
    core = core_with_a_step_in_flight()
    committed = _commit_weights(core, 3, False)
    core.collective_rpc.assert_not_called()
    core.pause_scheduler.return_value.set_result(None)
    assert committed.result(0) is None
    assert [call[0] for call in core.method_calls[2:]] == ["collective_rpc", "set_weight_version", "resume_scheduler"]
    assert not core.input_queue.empty(), "a core that has just gone idle would block on its queue"


@pytest.mark.parametrize(("paused", "failure"), [(True, None), (False, RuntimeError("corrupt"))])
def test_the_scheduler_stays_paused(paused, failure):
    core = core_with_a_step_in_flight(paused)
    core.collective_rpc.side_effect = failure
    committed = _commit_weights(core, 3, False)
    core.pause_scheduler.return_value.set_result(None)
    assert committed.exception(0) is failure
    core.resume_scheduler.assert_not_called()
