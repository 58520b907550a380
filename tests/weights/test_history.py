import random

import msgspec
import pytest

from rollfleet import WeightsError
from rollfleet_runtime.weights.history import LONGEST_CHAIN, History

MODEL = 10_000


def replayed(steps, state, effects):
    """A state is the list of deltas that it holds."""
    for step in steps:
        state = effects[step.upload] if step.whole else state + effects[step.upload]
    return state


@pytest.mark.parametrize("seed", range(6))
def test_every_kept_version_can_be_rebuilt_in_bounded_space_and_steps(seed):
    rng = random.Random(seed)
    history = History(keep=rng.choice([1, 5, 64]))
    states, effects = {0: []}, {}
    for version in range(1, 1001):
        size = rng.choices([0, 100, MODEL], [3, 10, 0.05])[0]
        entry = history.next_entry(f"u{version}", size, whole=size == MODEL)
        effects[entry.upload] = [version] if size else []
        states[version] = replayed([entry], states[version - 1], effects)
        history.add(entry)
        if history.needs_snapshot(MODEL):
            history.snapshots[version] = msgspec.structs.replace(entry, upload=f"s{version}", size=MODEL, whole=True)
            effects[f"s{version}"] = states[version]
        for expired, kept in zip(history.expired(), (history.versions, history.snapshots), strict=True):
            for gone in expired:
                del kept[gone.version]
        assert history.oldest == max(version - history.keep + 1, 0)
        want = rng.randint(max(history.oldest, 1), version)
        have = rng.randint(0, want - 1)
        steps = history.route(have, want)
        assert replayed(steps, states[have], effects) == states[want]
        assert steps[-1].version == want
        assert len(history.versions) <= history.keep + LONGEST_CHAIN + 1
        assert len(history.snapshots) <= history.keep // LONGEST_CHAIN + 2


def test_versions_that_change_no_tensor_need_no_snapshot():
    history = History(keep=4)
    for version in range(100):
        history.add(history.next_entry(f"u{version}", 0, adapter_upload=f"u{version}"))
    assert not history.needs_snapshot(MODEL)
    assert [step.version for step in history.route(0, 100)] == [100]


def test_a_version_out_of_range_is_named():
    history = History(keep=2)
    for version in range(5):
        history.add(history.next_entry(f"u{version}", 1))
    history.require(0)
    with pytest.raises(WeightsError, match="3 is no longer kept: the oldest is 4"):
        history.require(3)
    with pytest.raises(WeightsError, match="6 does not exist"):
        history.require(6)
