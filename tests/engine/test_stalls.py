import pytest

from rollfleet_runtime.engine.processes import Activity
from rollfleet_runtime.engine.stalls import StallJudge


def seconds_until_judged(device="gpu", stopped=False, runnable=False, cpu_share=0.0, asked=True, long_task=False):
    judge = StallJudge(device)
    for second in range(1, 4000):
        if judge.silent(Activity(stopped, runnable, second * cpu_share), asked, long_task):
            return second
    return None


@pytest.mark.parametrize(
    ("silence", "seconds"),
    [
        pytest.param({"stopped": True, "cpu_share": 1}, 5, id="one rank frozen while another spins"),
        pytest.param({"stopped": True, "asked": False}, 5, id="frozen while idle"),
        pytest.param({"stopped": True, "long_task": True}, 5, id="frozen in an update"),
        pytest.param({}, 10, id="deadlocked"),
        pytest.param({"cpu_share": 1}, 120, id="a GPU step that never ends"),
        pytest.param({"device": "cpu", "cpu_share": 1}, 600, id="a long prefill"),
        pytest.param({"device": "cpu", "runnable": True}, 600, id="starved of CPU"),
        pytest.param({"long_task": True}, 1800, id="a long update"),
        pytest.param({"asked": False}, None, id="idle"),
    ],
)
def test_how_long_a_silence_is_borne(silence, seconds):
    assert seconds_until_judged(**silence) == seconds


def test_progress_forgives_all_earlier_silence():
    judge = StallJudge("gpu")
    for _ in range(100):
        assert [judge.silent(Activity(True, False, 0), True, False) for _ in range(4)] == [None] * 4
        judge.progressed()


def seconds_until_stalled(judge, long_task=False):
    for second in range(1, 100):
        judge.silent(Activity(False, True, second), True, long_task)
        if judge.stalled:
            return second
    return None


def test_a_stall_is_judged_by_the_engines_own_slowest_step():
    judge = StallJudge("gpu")
    assert seconds_until_stalled(judge) == 10
    judge.progressed()
    assert seconds_until_stalled(judge) == 30
    for _ in range(3600):
        judge.progressed()
    assert seconds_until_stalled(judge) == 10


def test_a_long_task_is_no_stall_and_no_precedent():
    judge = StallJudge("gpu")
    assert seconds_until_stalled(judge, long_task=True) is None
    judge.progressed()
    assert seconds_until_stalled(judge) == 10
