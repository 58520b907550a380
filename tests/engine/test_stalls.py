import pytest

from rollfleet_runtime.engine.processes import Activity
from rollfleet_runtime.engine.stalls import StallJudge


def seconds_until_judged(device="gpu", stopped=False, runnable=False, cpu_share=0.0, asked=True, updating=False):
    judge = StallJudge(device)
    for second in range(1, 4000):
        if judge.silent(Activity(stopped, runnable, second * cpu_share), asked, updating):
            return second
    return None


@pytest.mark.parametrize(
    ("silence", "seconds"),
    [
        pytest.param({"stopped": True, "cpu_share": 1}, 5, id="one rank frozen while another spins"),
        pytest.param({"stopped": True, "asked": False}, 5, id="frozen while idle"),
        pytest.param({"stopped": True, "updating": True}, 5, id="frozen in an update"),
        pytest.param({}, 10, id="deadlocked"),
        pytest.param({"cpu_share": 1}, 120, id="a GPU step that never ends"),
        pytest.param({"device": "cpu", "cpu_share": 1}, 600, id="a long prefill"),
        pytest.param({"device": "cpu", "runnable": True}, 600, id="starved of CPU"),
        pytest.param({"updating": True}, 1800, id="a long update"),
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
