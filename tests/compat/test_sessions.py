"""Sessions' segments, expiry and bounds, and the splicing of prompts."""

from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollfleet.errors import NotFoundError, TooLargeError, UnavailableError
from rollfleet.wire.samples import Tokens
from rollfleet_runtime.compat import sessions as module
from rollfleet_runtime.compat.sessions import Sessions
from rollfleet_runtime.compat.translator.splicing import Splicer
from tests.support.models import byte_tokenizer

TOKENIZER = byte_tokenizer()


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def splicer(*histories):
    return Splicer([array("i", history).tobytes() for history in histories])


def say(session, prompt, reply, version=0):
    columns = array("i", reply), array("f", [-0.5] * len(reply)), array("i", [version] * len(reply))
    session.record(array("i", prompt).tobytes(), Tokens(*map(bytes, columns)), "stop")


def test_a_turn_extends_the_longest_segment_that_it_begins_with():
    session = Sessions().open(60)
    say(session, [1], [2])
    say(session, [1], [2, 3], version=1)
    say(session, [7], [8])
    say(session, [1, 2, 3, 4], [5], version=2)
    retried, joined, other = session.segments()
    assert (retried.token_ids, other.token_ids, joined.token_ids) == ([1, 2], [7, 8], [1, 2, 3, 4, 5])
    assert joined.mask == [False, True, True, False, True]
    assert joined.versions == [-1, 1, 1, -1, 2]
    assert joined.logprobs == [0, -0.5, -0.5, 0, -0.5]


def test_a_session_expires_when_idle_but_not_during_a_turn():
    sessions = Sessions(clock := Clock())
    name = sessions.open(10).name
    with sessions.turn(name):
        clock.now = 100
        sessions.open(10)
    clock.now = 109
    assert sessions.get(name).name == name
    clock.now = 120
    with pytest.raises(NotFoundError, match="expired"):
        sessions.get(name)


def test_full_memory_refuses_new_work_and_drops_nothing(monkeypatch):
    for limit, value in {"MAX_SESSIONS": 2, "MAX_SESSION_BYTES": 4000, "MAX_TOTAL_BYTES": 4000}.items():
        monkeypatch.setattr(module, limit, value)
    sessions = Sessions(clock := Clock())
    large, small = sessions.open(10), sessions.open(60)
    say(large, [1] * 1000, [2])
    clock.now = 5
    with pytest.raises(UnavailableError, match="2 sessions"):
        sessions.open(10)
    with pytest.raises(TooLargeError), sessions.turn(large.name):
        pass
    with pytest.raises(UnavailableError, match="Close some"), sessions.turn(small.name):
        pass
    assert len(sessions.get(large.name).segments()[0].token_ids) == 1001
    clock.now = 20
    with sessions.turn(small.name):
        sessions.open(10)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 511), min_size=1, max_size=40), st.text(max_size=8))
def test_any_sampled_tokens_survive_being_sent_back_as_text(history, more):
    text = TOKENIZER.decode(history) + "</s>" + more
    both = splicer(history[:1], history)
    for spliced in (both.from_text(TOKENIZER, text), splicer(history).from_tokens(TOKENIZER, TOKENIZER.encode(text))):
        assert spliced[: len(history)] == history
        assert TOKENIZER.decode(spliced) == text


def test_other_text_is_left_as_it_was_rendered():
    rendered = TOKENIZER.encode("ac and more")
    assert splicer(TOKENIZER.convert_tokens_to_ids(["ab"])).from_tokens(TOKENIZER, rendered) == rendered
