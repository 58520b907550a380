"""An agent that knows only OpenAI's chat API, on a real fleet."""

import openai
import pytest

from rollfleet.errors import NotFoundError
from tests.compat.samples import CALLING, HELLO, TOLERANCE, TOOLS
from tests.support.models import byte_tokenizer
from tests.support.reference import reference_logprobs

# Tokens that encoding their text never gives.
PAIRS = {"allowed_token_ids": list(range(259, 512)), "return_token_ids": True}


@pytest.fixture
def session(client):
    return client.open_session()


@pytest.fixture
def agent(api, session):
    return api.with_options(base_url=session.base_url)


def test_turns_join_into_one_segment_of_the_sampled_tokens(agent, client, session, models):
    name = agent.models.list().data[0].id
    messages, said = list(HELLO), []
    for _ in range(2):
        (choice,) = agent.chat.completions.create(model=name, messages=messages, max_tokens=7, extra_body=PAIRS).choices
        messages += [choice.message, {"role": "user", "content": "Go on"}]
        said += choice.token_ids
    stream = agent.chat.completions.create(model=name, messages=messages, max_tokens=7, extra_body=PAIRS, stream=True)
    said += [token for chunk in stream for token in chunk.choices[0].model_extra.get("token_ids") or ()]

    trajectory = client.trajectory(session)
    (segment,) = trajectory.segments
    assert [(turn.end - turn.start, turn.finish_reason) for turn in segment.turns] == [(7, "length")] * 3
    assert f"<s>assistant:{messages[1].content}</s><s>user:Go on</s>" in byte_tokenizer().decode(segment.token_ids)
    batch = trajectory.to_tensors()
    assert batch.input_ids[batch.mask].tolist() == said
    assert batch.versions.unique().tolist() == [-1, client.status().version]
    expected = [0.0] * len(segment.mask)
    logits = models.policy(batch.input_ids).logits[0]
    for at in batch.mask[0].nonzero().flatten().tolist():
        expected[at] = logits[at - 1, 259:].log_softmax(-1)[segment.token_ids[at] - 259].item()
    assert batch.logprobs[0].tolist() == pytest.approx(expected, abs=TOLERANCE)


def test_a_tool_call_and_its_result_are_one_segment(agent, client, session, models):
    asked = {"model": "m", "tools": TOOLS}
    called = agent.chat.completions.create(**asked, messages=HELLO, extra_body=CALLING).choices[0].message
    messages = [*HELLO, called, {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Rain"}]
    agent.chat.completions.create(**asked, messages=messages, max_tokens=5, extra_body={"ignore_eos": True})
    (segment,) = client.trajectory(session).segments
    call, answer = segment.turns
    assert byte_tokenizer().decode(segment.token_ids[call.end : answer.start]) == "<s>tool:Rain</s><s>assistant:"
    expected = reference_logprobs(models.policy, segment.token_ids[: answer.start], segment.token_ids[answer.start :])
    assert segment.logprobs[answer.start :] == pytest.approx(expected, abs=TOLERANCE)


def test_an_edited_history_starts_a_segment_and_a_judge_leaves_none(agent, client, session):
    agent.chat.completions.create(model="m", messages=HELLO, max_tokens=4, extra_body=PAIRS)
    agent.chat.completions.create(model="viewer", messages=HELLO, max_tokens=1)
    edited = [*HELLO, {"role": "assistant", "content": "A summary"}, *HELLO]
    agent.chat.completions.create(model="m", messages=edited, max_tokens=3, extra_body=PAIRS)
    batch = client.trajectory(session, close=False).to_tensors()
    assert batch.mask.sum(1).tolist() == [4, 3]
    assert batch.attention_mask.sum(1).tolist() == [len(each.mask) for each in client.trajectory(session).segments]


@pytest.mark.parametrize("options", [{"add_special_tokens": True}, {"truncate_prompt_tokens": 400}])
def test_a_turn_that_is_tokenised_whole_still_extends_its_segment(agent, client, session, options):
    first = agent.chat.completions.create(model="m", messages=HELLO, max_tokens=4, extra_body=PAIRS | options)
    messages = [*HELLO, first.choices[0].message, *HELLO]
    agent.chat.completions.create(model="m", messages=messages, max_tokens=3, extra_body=PAIRS | options)
    assert client.trajectory(session).to_tensors().mask.sum(1).tolist() == [7]


@pytest.mark.parametrize("length", [5000, 1_000_000])
def test_a_turn_that_outgrows_the_model_is_refused(agent, client, session, length):
    first = agent.chat.completions.create(model="m", messages=HELLO, max_tokens=4, extra_body=PAIRS)
    messages = [*HELLO, first.choices[0].message, {"role": "user", "content": "x" * length}]
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        agent.chat.completions.create(model="m", messages=messages, max_tokens=3)
    assert client.trajectory(session).to_tensors().mask.sum(1).tolist() == [4]


def test_a_closed_session_fails_loudly(agent, client, session):
    with pytest.raises(openai.BadRequestError, match="n must be 1"):
        agent.chat.completions.create(model="m", messages=HELLO, n=2)
    assert client.trajectory(session).segments == []
    with pytest.raises(openai.NotFoundError, match="no session"):
        agent.chat.completions.create(model="m", messages=HELLO)
    with pytest.raises(NotFoundError, match="no session"):
        client.trajectory(session)
