"""The OpenAI API on a real fleet, through OpenAI's own client."""

import base64
import hashlib
import io
import json
import os
import signal
from itertools import islice

import openai
import pytest
from PIL import Image
from transformers import AutoImageProcessor

from tests.compat.samples import (
    CALLING,
    ENDLESS,
    HELLO,
    PROMPT,
    TOLERANCE,
    TOOLS,
    assert_sampled_from,
    busy_engine,
    refusal,
)
from tests.support.models import byte_tokenizer
from tests.support.reference import reference_logits

# The client marks /v1/completions so, and trainers use it all the same.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def test_models_are_the_policy_and_then_the_pools(api):
    assert [(model.id, model.max_model_len) for model in api.models.list()] == [("m", 2048), ("viewer", 2048)]
    assert api.models.retrieve("policy").root.endswith("policy")
    with pytest.raises(openai.NotFoundError, match=r"`gpt` does not exist\. The models are: m, viewer"):
        api.completions.create(model="gpt", prompt="a")


def test_a_wrong_key_is_refused(api):
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="wrong").chat.completions.create(model="m", messages=HELLO)


def test_completions_have_the_logprobs_that_were_sampled_with(api, models):
    prompts = [PROMPT, [9, 9]]
    reply = api.completions.create(model="m", prompt=prompts, n=3, max_tokens=12, logprobs=2, extra_body=ENDLESS)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 72)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 6
    for choice in reply.choices:
        assert_sampled_from(models.policy, prompts[choice.index // 3], choice.token_ids, choice.logprobs.token_logprobs)


def test_chat_has_the_logprobs_that_were_sampled_with(api, models):
    reply = api.chat.completions.create(
        model="policy", messages=HELLO, max_completion_tokens=9, logprobs=True, top_logprobs=3, extra_body=ENDLESS
    )
    (choice,) = reply.choices
    assert byte_tokenizer().decode(reply.prompt_token_ids) == "<s>user:Hello</s><s>assistant:"
    assert [len(token.top_logprobs) for token in choice.logprobs.content] == [3] * 9
    logprobs = [token.logprob for token in choice.logprobs.content]
    assert_sampled_from(models.policy, reply.prompt_token_ids, choice.token_ids, logprobs)


def test_a_tool_is_called_and_its_result_is_read(api):
    asked = {"model": "m", "messages": HELLO, "tools": TOOLS, "extra_body": CALLING}
    whole = api.chat.completions.create(**asked).choices[0]
    with api.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages = [*HELLO, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    reply = api.chat.completions.create(model="m", messages=messages, tools=TOOLS, max_tokens=1, extra_body=ENDLESS)
    assert "</tool_call></s><s>tool:Rain</s>" in byte_tokenizer().decode(reply.prompt_token_ids)


def test_a_malformed_tool_call_stays_text_and_leaves_the_log_quiet(api, fleet):
    broken = "<tool_call>{weather</tool_call>"
    forced = {"structured_outputs": {"choice": [broken]}}
    (choice,) = api.chat.completions.create(model="m", messages=HELLO, tools=TOOLS, extra_body=forced).choices
    assert (choice.message.content, choice.message.tool_calls or []) == (broken, [])
    assert [each for each in fleet.logged() if "tool" in each["logger"]] == []


def png(colour):
    Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def test_an_image_is_seen_by_an_auxiliary_pool(api, models):
    processor = AutoImageProcessor.from_pretrained(models.folder / "viewer")
    for colour in ("red", "blue"):
        image = Image.new("RGB", (32, 32), colour)
        parts = [{"type": "image_url", "image_url": {"url": png(colour)}}, {"type": "text", "text": "What is it?"}]
        reply = api.chat.completions.create(
            model="viewer",
            messages=[{"role": "user", "content": parts}],
            max_tokens=8,
            logprobs=True,
            extra_body={**ENDLESS, "allowed_token_ids": list(range(3, 500))},
        )
        (choice,) = reply.choices
        pixels = processor(image, return_tensors="pt")["pixel_values"]
        logits = reference_logits(models.viewer, reply.prompt_token_ids, choice.token_ids, pixel_values=pixels)
        expected = logits[:, 3:500].log_softmax(-1)[range(8), [token - 3 for token in choice.token_ids]]
        assert [token.logprob for token in choice.logprobs.content] == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_features_that_were_changed_are_refused(http, models):
    rendered = http.post("/v1/chat/completions/render", json={"model": "viewer", "messages": picture(png("red"))})
    body = rendered.json() | {"sampling_params": {"max_tokens": 1}}
    features = body["features"]
    (place,) = features["mm_placeholders"]["image"]
    assert http.post("/inference/v1/generate", json=body).status_code == 200
    unsigned = hashlib.sha256(f"{models.folder / 'viewer'}\n{place['length']}\nAAAA".encode()).hexdigest()
    for changed, cause in [
        ({"kwargs_data": {"image": ["AAAA"]}, "mm_hashes": {"image": [unsigned]}}, "does not match"),
        ({"mm_placeholders": {"image": [{"offset": place["offset"], "length": 3}]}}, "does not match"),
        ({"mm_placeholders": {"image": [place | {"offset": 999}]}}, "token_ids"),
        ({"kwargs_data": {"image": ["AAAA"]}}, "does not match"),
        ({"kwargs_data": None, "mm_metadata": None}, "kwargs_data"),
        ({"kwargs_refs": {"image": [None]}}, "`features.kwargs_refs`"),
    ]:
        assert cause in refusal(http.post("/inference/v1/generate", json=body | {"features": features | changed}))
    assert "does not match" in refusal(http.post("/inference/v1/generate", json=body | {"model": "m"}))


def picture(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": "a", "best_of": 2}, "`best_of`"),
        ("/v1/completions", {"prompt": "a", "use_beam_search": True}, "`use_beam_search`"),
        ("/v1/completions", {"prompt": "a", "prompt_embeds": "AAAA"}, "`prompt_embeds`"),
        ("/v1/completions", {"prompt": "a", "temprature": 0}, "`temprature`"),
        ("/v1/completions", {"prompt": "a", "stream": True, "stream_options": {"x": 1}}, "`stream_options.x`"),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "a", "x": 1}}, "`structured_outputs.x`"),
        ("/v1/completions", {"prompt": "a", "logprobs": 21, "stream": True}, "max allowed: 20"),
        ("/v1/completions", {"prompt": "a", "n": 5000, "stream": True}, "<= 4096"),
        ("/v1/completions", {"prompt": "a", "max_tokens": "many"}, "max_tokens"),
        ("/v1/completions", {"prompt": [600]}, "600"),
        ("/v1/completions", {"prompt": [5] * 3000}, "2048"),
        ("/v1/completions", [], "Bad body"),
        ("/v1/chat/completions", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "`chat_template`"),
        ("/v1/chat/completions", {"messages": HELLO, "chat_template_kwargs": {"tokenize": True}}, "tokenize"),
        ("/v1/chat/completions", {"messages": HELLO, "priority": 1}, "`priority`"),
        ("/v1/chat/completions", {"messages": HELLO, "tools": TOOLS, "model": "viewer"}, "tool_call_parser"),
        ("/v1/chat/completions", {"messages": "Hello"}, "messages"),
        ("/v1/chat/completions", {"messages": picture("file:///a.png"), "model": "viewer"}, "data: URL"),
        ("/v1/chat/completions", {"messages": picture("data:image/png;base64,AAAA"), "model": "viewer"}, "image"),
        ("/tokenize", {"messages": picture("file:///a.png"), "model": "viewer"}, "data: URL"),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"x": 1}}, "`sampling_params.x`"),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {}, "content_parts": [{}]}, "`content_parts`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, path, body, cause):
    assert cause in refusal(http.post(path, json=body))


def test_a_field_at_its_default_is_no_reason_to_refuse(http):
    body = {"messages": HELLO, "max_tokens": 1, "priority": 0, "store": False, "use_beam_search": False, "audio": None}
    assert http.post("/v1/chat/completions", json=body).status_code == 200


def test_what_render_gives_can_be_sampled_in_a_group_of_any_size(http):
    body = {"messages": HELLO, "tools": TOOLS, "max_tokens": 1, "n": 129}
    reply = http.post("/inference/v1/generate", json=http.post("/v1/chat/completions/render", json=body).json())
    assert len(reply.json().get("choices", ())) == 129, reply.text


def test_too_many_samples_are_refused_and_none_runs_on(http, fleet):
    assert "65536 samples" in refusal(http.post("/v1/completions", json={"prompt": [[5]] * 17, "n": 4096}), 413)
    status = fleet.status()
    assert not status.pools[0].waiting and not any(engine.samples for engine in status.engines)


def test_a_client_that_goes_away_stops_its_samples(api, fleet):
    with api.completions.create(model="m", prompt=PROMPT, n=32, max_tokens=2000, stream=True, extra_body=ENDLESS) as s:
        next(s)
    fleet.wait_until(lambda status: not any(engine.samples for engine in status.engines), 3)


def test_a_stream_carries_on_when_its_engine_is_killed(api, fleet, models):
    fleet.wait_ready()
    asked = {"model": "m", "messages": HELLO, "stream": True, "extra_body": ENDLESS}
    # Its seed keeps this one from moving, and it cannot start again once part of it was sent.
    seeded = api.chat.completions.create(**asked, max_tokens=2000, seed=1)
    victim = busy_engine(fleet)
    streams = [api.chat.completions.create(**asked, max_tokens=300, logprobs=True) for _ in range(4)]
    begun = [list(islice(stream, 2)) for stream in streams]
    assert next(engine.samples for engine in fleet.status().engines if engine.name == victim.name) > 1
    os.kill(victim.pid, signal.SIGKILL)
    for (opening, first), stream in zip(begun, streams, strict=True):
        choices = [chunk.choices[0] for chunk in (first, *stream)]
        ids = [token for choice in choices for token in choice.token_ids]
        assert (len(ids), choices[-1].finish_reason) == (300, "length")
        # A detokenizer holds back the bytes of a character that is not whole yet.
        text = byte_tokenizer().decode(ids, skip_special_tokens=True)
        assert "".join(choice.delta.content or "" for choice in choices).rstrip("\ufffd") == text.rstrip("\ufffd")
        logprobs = [token.logprob for choice in choices for token in choice.logprobs.content]
        assert_sampled_from(models.policy, opening.prompt_token_ids, ids, logprobs)
    with pytest.raises(openai.APIError, match="part of it was streamed"):
        list(seeded)
