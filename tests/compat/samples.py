"""Requests and checks that the tests share."""

import pytest

from tests.support.reference import reference_logprobs

ENGINE_ARGS = {"max_model_len": 2048, "tool_call_parser": "hermes", "enable_auto_tool_choice": True}
TEMPLATE = (
    "{% for tool in tools or [] %}<s>tool: {{ tool.function.name }}</s>{% endfor %}"
    "{% for message in messages %}<s>{{ message.role }}:{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
PROMPT = [5, 80, 300, 17]
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]},
        },
    }
]
# A random model calls a tool when it may say nothing else.
CALLING = {
    "structured_outputs": {"choice": ['<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>']}
}
ENDLESS = {"ignore_eos": True, "return_token_ids": True}
# A perturbed model is about 0.5 away.
TOLERANCE = 0.08


def assert_sampled_from(model, prompt_ids, token_ids, logprobs):
    assert logprobs == pytest.approx(reference_logprobs(model, prompt_ids, token_ids), abs=TOLERANCE)


def complete(http, **fields):
    reply = http.post("/v1/completions", json={"prompt": PROMPT, "logprobs": 0, **ENDLESS, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def assert_serves(http, model, name="m"):
    choice = complete(http, model=name)
    assert_sampled_from(model, PROMPT, choice["token_ids"], choice["logprobs"]["token_logprobs"])


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    assert reply.json()["error"]["code"] == status
    return reply.json()["error"]["message"]


def busy_engine(fleet):
    status = fleet.wait_until(lambda status: any(engine.samples for engine in status.engines), 60)
    return next(engine for engine in status.engines if engine.samples)
