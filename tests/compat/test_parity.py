"""The same requests to a stock vLLM server and to a fleet give the same replies."""

import json
from functools import reduce

import httpx
import pytest

from benchmarks.stock_server import CPU_MEMORY, stock_server
from tests.compat.samples import CALLING, ENGINE_ARGS, HELLO, PROMPT, TOLERANCE, TOOLS

# What a fleet's engines do by default, and stock vLLM when asked.
STOCK_ARGS = {"logprobs_mode": "processed_logprobs", "generation_config": "vllm", "enable_scale_out": True}
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 12}
COMPLETION = {**GREEDY, "prompt": PROMPT, "return_token_ids": True}
CHAT = {**GREEDY, "messages": HELLO, "return_token_ids": True}
GENERATE = {"model": "m", "token_ids": PROMPT, "sampling_params": {"temperature": 0, "max_tokens": 12, "logprobs": 1}}
NAMED_TOOL = {"type": "function", "function": {"name": "weather"}}
# Only `ab` can be sampled.
REPEATING = {"allowed_token_ids": [260]}

REQUESTS = {
    "text": ("/v1/completions", {**GREEDY, "prompt": ["Once", "Twice upon"]}),
    "logprobs": ("/v1/completions", {**COMPLETION, "logprobs": 1}),
    "ids for tokens": ("/v1/completions", {**COMPLETION, "logprobs": 0, "return_tokens_as_token_ids": True}),
    "several": ("/v1/completions", {**COMPLETION, "n": 2, "temperature": 1, "top_k": 1, **REPEATING}),
    "echo": ("/v1/completions", {**GREEDY, "prompt": "Once", "echo": True, "logprobs": 0}),
    "stop string": ("/v1/completions", {**COMPLETION, **REPEATING, "stop": "bab", "logprobs": 0}),
    "stop token": ("/v1/completions", {**COMPLETION, **REPEATING, "stop_token_ids": [260]}),
    "end of text": ("/v1/completions", {**COMPLETION, "logit_bias": {"2": 100}, "min_tokens": 3}),
    "truncation": ("/v1/completions", {**COMPLETION, "truncate_prompt_tokens": 2}),
    "chat": ("/v1/chat/completions", {**CHAT, "logprobs": True, "top_logprobs": 1}),
    "tool": ("/v1/chat/completions", {**CHAT, "tools": TOOLS, "max_tokens": 99, **CALLING}),
    "named tool": ("/v1/chat/completions", {**CHAT, "tools": TOOLS, "max_tokens": 6, "tool_choice": NAMED_TOOL}),
    "generate": ("/inference/v1/generate", GENERATE),
}
UNSTREAMED = {
    "prompt logprobs": ("/v1/completions", {**COMPLETION, "prompt_logprobs": 0}),
    "render": ("/v1/chat/completions/render", CHAT),
    "tokenize": ("/tokenize", {"model": "m", "prompt": "Héllo", "return_token_strs": True}),
    "tokenize chat": ("/tokenize", {"model": "m", "messages": HELLO, "tools": TOOLS}),
    "detokenize": ("/detokenize", {"model": "m", "tokens": PROMPT}),
    "too long": ("/v1/completions", {**COMPLETION, "max_tokens": 9999}),
}
# A fleet does not know a sampled token's rank, and counts its own versions.
NOT_COMPARED = {"id", "request_id", "created", "system_fingerprint", "rank", "version"}


@pytest.fixture(scope="module")
def stock(models):
    arguments = ENGINE_ARGS | STOCK_ARGS | CPU_MEMORY | {"enforce_eager": True}
    with stock_server(models.folder / "policy", arguments) as server, httpx.Client(base_url=server.url) as plain:
        plain.timeout = 200
        yield plain


def assert_same(ours, theirs, where="reply"):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs.keys() - NOT_COMPARED:
            assert_same(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(theirs, list):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert ours == (pytest.approx(theirs, abs=TOLERANCE) if isinstance(theirs, float) else theirs), where


def joined(reply):
    """A stream's events, added up for each choice: either server may send several steps in one event."""
    assert reply.headers["Content-Type"].startswith("text/event-stream"), reply.text
    *events, usage, done = (event.removeprefix("data: ") for event in reply.text.split("\n\n")[:-1])
    choices = {}
    for event in map(json.loads, events):
        (choice,) = event.pop("choices")
        choices[choice["index"]] = add(choices.get(choice["index"]), {"keys": dict.fromkeys(event), **choice})
    return {"choices": choices, "usage": json.loads(usage), "done": done}


def add(total, part, key=None):
    if key == "tool_calls":
        return [reduce(add, [*(total or ()), *(part or ())])]
    if part is None or (total is None and not isinstance(part, dict)):
        return part if total is None else total
    if isinstance(part, dict):
        total = total or {}
        return {key: add(total.get(key), part.get(key), key) for key in total | part}
    return total + part if isinstance(part, str | list) else part


@pytest.mark.parametrize("name", REQUESTS | UNSTREAMED)
def test_a_reply_is_the_same(http, stock, name):
    path, body = (REQUESTS | UNSTREAMED)[name]
    ours, theirs = http.post(path, json=body), stock.post(path, json=body)
    assert ours.status_code == theirs.status_code == (400 if name == "too long" else 200), (ours.text, theirs.text)
    assert_same(ours.json(), theirs.json())


@pytest.mark.parametrize("name", REQUESTS)
def test_a_stream_is_the_same(http, stock, name):
    path, body = REQUESTS[name]
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    assert_same(joined(http.post(path, json=body)), joined(stock.post(path, json=body)))


def test_prompt_tokens_have_the_same_ranks(http, stock):
    def ranks(server):
        (choice,) = server.post("/v1/completions", json={**COMPLETION, "prompt_logprobs": 2}).json()["choices"]
        return [each[str(token)]["rank"] for token, each in zip(PROMPT[1:], choice["prompt_logprobs"][1:], strict=True)]

    assert ranks(http) == pytest.approx(ranks(stock), abs=5)


def test_models_and_version_are_the_same(http, stock):
    assert http.get("/version").json() == stock.get("/version").json()
    ours, theirs = (server.get("/v1/models").json()["data"][0] for server in (http, stock))
    assert_same(ours, theirs | {"owned_by": "rollfleet", "permission": []})
