"""The OpenAPI document, from the gateway program itself, with every route that it registers."""

import asyncio
import json
import socket
import sys
from pathlib import Path

import httpx
import pytest
from openapi_spec_validator import validate

from rollfleet import RollfleetError
from rollfleet_runtime.gateway import __main__ as program
from rollfleet_runtime.openapi.document import document
from tests.openapi.schemas import DESCRIBED, DOCUMENT, mistakes
from tests.support.simulated_cluster import SimulatedCluster
from tests.support.simulated_gateway import TOKEN, SimulatedGateway

MODEL = Path(__file__).parents[1] / "weights/format-1/model"


@pytest.fixture
async def http(tmp_path, monkeypatch):
    """A client of a whole gateway that has no engines, and so needs no Ray."""
    (tmp_path / "wanted.json").write_text(json.dumps({"spec": {"model": str(MODEL), "replicas": 0}}))
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    arguments = [f"--wanted={tmp_path / 'wanted.json'}", f"--state-dir={tmp_path}", "--ray-address=", f"--url={url}"]
    monkeypatch.setattr(sys, "argv", ["gateway", *arguments, f"--listen-fd={listener.detach()}"])
    monkeypatch.setattr(program, "RayCluster", SimulatedCluster)
    serving = asyncio.create_task(program.serve(program.parse_arguments(), TOKEN))
    async with httpx.AsyncClient(base_url=url, auth=("user", TOKEN), timeout=60) as client:
        yield client
    serving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await serving


async def test_the_served_document_is_valid_and_has_every_route_and_no_other(http):
    reply = await http.get("/openapi.json")
    assert reply.status_code == 200, reply.text
    served = reply.json()
    validate(served)
    assert {f"{method.upper()} {path}" for path, methods in served["paths"].items() for method in methods} == DESCRIBED


def test_a_route_with_no_description_is_named():
    with pytest.raises(RollfleetError, match="for POST /v1/new"):
        document({*DESCRIBED, "POST /v1/new"})


async def test_only_routes_described_as_open_answer_without_the_token(http):
    for path, methods in DOCUMENT["paths"].items():
        for method, operation in methods.items():
            refused = (await http.request(method, path, auth=None)).status_code == 401
            assert refused == (operation.get("security") != []), (method, path)


@pytest.mark.parametrize(
    "route",
    [
        "GET /v1/status",
        "POST /v1/sessions",
        "GET /is_sleeping",
        "GET /is_paused",
        "POST /pause",
        "POST /reset_prefix_cache",
        "GET /get_world_size",
        "GET /weight_info",
    ],
)
async def test_replies_are_as_described(http, route):
    method, path = route.lower().split()
    reply = await http.request(method, path)
    assert reply.status_code == 200, reply.text
    assert mistakes(reply.json(), path, method, "responses", "200") == []


@pytest.mark.parametrize(
    ("body", "good"),
    [
        ({"prompts": ["2 + 2 =", {"content": [17, 4], "metadata": 7}], "sampling": {"n": 2, "max_tokens": 3}}, True),
        ({"prompts": [[1]], "sampling": {"n": 0}}, False),
        ({"prompts": [[1]], "sampling": {"max_new_tokens": 3}}, False),
        ({"prompts": [{"content": [1], "sampling": {"top_p": 2}}]}, False),
        ({"prompt": "text"}, False),
    ],
)
def test_the_document_and_the_gateway_agree_on_sampling(body, good):
    with SimulatedGateway() as gateway:
        reply = httpx.post(f"{gateway.url}/v1/generate", json=body, auth=("user", TOKEN))
    assert reply.status_code == (200 if good else 400)
    assert bool(mistakes(body, "/v1/generate", "post", "requestBody")) != good
    if good:
        assert mistakes(reply.json(), "/v1/generate", "post", "responses", "200") == []
