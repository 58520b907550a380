import msgspec
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from rollfleet.errors import WeightsError
from rollfleet.weights import codec

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@st.composite
def changes(draw):
    word_bytes = draw(st.sampled_from([1, 2, 4]))
    index = sorted(draw(st.sets(st.integers(0, 2**30 - 1) | st.integers(0, 5000), min_size=1, max_size=60)))
    step = st.integers(1, 256**word_bytes - 1)
    steps = draw(st.lists(step, min_size=len(index), max_size=len(index)))
    return np.array(index, np.int32), np.array(steps, f"u{word_bytes}")


@seeded
@given(changes())
def test_changes_round_trip(change):
    index, steps = change
    payload = codec.encode_changes(index, steps)
    found_index, found_steps = codec.decode_changes(payload, len(index), int(index[-1]) + 1, steps.itemsize)
    assert (found_index.tolist(), found_steps.tolist()) == (index.tolist(), steps.tolist())


@pytest.mark.parametrize("word_bytes", [1, 2])
def test_every_bit_pattern_round_trips(word_bytes):
    words = np.arange(256**word_bytes).astype(f"u{word_bytes}")
    assert np.array_equal(codec.decode_whole(codec.encode_whole(words), len(words), word_bytes), words)
    index = np.arange(len(words) - 1, dtype=np.int32)
    _, steps = codec.decode_changes(codec.encode_changes(index, words[1:]), len(index), len(index), word_bytes)
    assert np.array_equal(steps, words[1:])


@seeded
@given(st.lists(st.integers(0, 2**32 - 1), min_size=1))
def test_wide_words_round_trip(values):
    assert codec.decode_whole(codec.encode_whole(np.array(values, np.uint32)), len(values), 4).tolist() == values


@seeded
@given(changes(), st.data())
def test_a_damaged_block_is_refused_or_unharmed(change, data):
    index, steps = change
    payload = bytearray(codec.encode_changes(index, steps))
    at = data.draw(st.integers(0, len(payload) - 1))
    payload[at] ^= data.draw(st.integers(1, 255))
    try:
        found = codec.decode_changes(bytes(payload), len(index), 2**30, steps.itemsize)
    except WeightsError:
        return
    assert (found[0].tolist(), found[1].tolist()) == (index.tolist(), steps.tolist())


def test_a_change_outside_the_block_is_refused():
    payload = codec.encode_changes(np.array([3, 100], np.int32), np.array([1, 1], np.uint16))
    with pytest.raises(WeightsError, match="outside"):
        codec.decode_changes(payload, 2, 100, 2)


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"\xc1",
        msgspec.msgpack.encode([b"x"] * 3),
        msgspec.msgpack.encode([zstandard.compress(bytes(1 << 26))] * 2),
    ],
    ids=["empty", "not msgpack", "too many planes", "inflates"],
)
def test_a_malformed_block_is_refused(payload):
    with pytest.raises(WeightsError, match="corrupt"):
        codec.decode_whole(payload, 10, 2)
