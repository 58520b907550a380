import asyncio
import io
from base64 import b64encode

import msgspec
import pytest
from aiohttp.test_utils import TestClient, TestServer

from rollfleet.prompts import AskMaker
from rollfleet.wire.limits import MAX_BODY_BYTES, MAX_PROMPTS_PER_CALL
from rollfleet.wire.samples import Closing, Reply, Submit
from rollfleet.wire.status import OPERATOR_HEADER
from rollfleet_runtime.gateway.app import build_app
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.middleware import RoleTokens
from tests.support.simulated_cluster import SimulatedCluster, simulated_fleet, spec_of, until

TOKEN = "open-sesame"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
ENDLESS = {"prompts": [[1]], "sampling": {"n": 10, "max_tokens": 90_000}}


@pytest.fixture
async def fleet():
    async with simulated_fleet(spec_of(), SimulatedCluster()) as fleet:
        await until(fleet.serving, every=0.001)
        yield fleet


@pytest.fixture
def backlog():
    return Backlog(max_samples=10)


@pytest.fixture
async def http(fleet, backlog):
    async with TestClient(TestServer(build_app(fleet, TOKEN, backlog=backlog))) as client:
        yield client


async def test_only_the_probes_are_open(http):
    for route in http.app.router.routes():
        path = route.resource.canonical.format(name="x")
        for header in ("", "Bearer wrong", "Basic !!", "Bearer é", f"Basic {b64encode(TOKEN.encode()).decode()}"):
            reply = await http.request(route.method, path, headers={"Authorization": header})
            assert reply.status == (200 if path in ("/healthz", "/readyz") else 401), (path, header)


async def test_prometheus_may_only_scrape_and_only_the_operator_may_change_the_pools(fleet):
    app = build_app(fleet, TOKEN, roles=RoleTokens(metrics="scraper", operator="proof"))
    async with TestClient(TestServer(app)) as http:
        scraper, wanted = {"Authorization": "Bearer scraper"}, {"spec": {"model": "simulated", "replicas": 3}}
        assert (await http.get("/metrics", headers=scraper)).status != 401
        assert (await http.get("/v1/status", headers=scraper)).status == 401
        for proof, status, replicas in (("", 401, 1), (TOKEN, 401, 1), ("proof", 200, 3)):
            reply = await http.put("/v1/fleet", json=wanted, headers=BEARER | {OPERATOR_HEADER: proof})
            assert (reply.status, fleet.pools["policy"].replicas) == (status, replicas)


async def test_a_role_that_has_no_token_is_open_to_nobody(http):
    assert (await http.get("/metrics", headers={"Authorization": "Bearer "})).status == 401
    for proof in ("", TOKEN):
        reply = await http.put(
            "/v1/fleet", json={"spec": {"model": "simulated"}}, headers=BEARER | {OPERATOR_HEADER: proof}
        )
        assert (reply.status, "operator-token" in await reply.text()) == (401, True)


async def test_the_token_may_be_a_basic_password(http):
    reply = await http.get(
        "/v1/status", headers={"Authorization": f"Basic {b64encode(b'any:' + TOKEN.encode()).decode()}"}
    )
    status = await reply.json()
    assert status["version"] == 0
    assert (
        status["engines"][0].items() >= {"name": "policy-0", "pool": "policy", "state": "ready", "version": 0}.items()
    )


async def test_dummy_weights_are_not_sampled(http, fleet):
    fleet.weights.loaded = False
    body = {"prompts": [[1]], "sampling": {"max_tokens": 1}}
    work = asyncio.ensure_future(http.post("/v1/generate", json=body, headers=BEARER))
    await until(lambda: fleet.router("policy").waiting)
    assert (await http.get("/readyz")).status == 503
    await fleet.weights.publish()
    fleet.weights.loaded = True
    assert (await (await work).json())["groups"][0]["samples"][0]["versions"] == [1]


async def test_generate_in_json(http):
    body = {
        "prompts": ["hi", {"content": [4], "metadata": {"id": 7}, "sampling": {"n": 2}}],
        "sampling": {"max_tokens": 2},
    }
    reply = await http.post("/v1/generate", data=b"\xef\xbb\xbf" + msgspec.json.encode(body), headers=BEARER)
    text, ids = (await reply.json())["groups"]
    assert (text["prompt_token_ids"], ids["metadata"], len(ids["samples"])) == ([104, 105], {"id": 7}, 2)
    assert ids["samples"][0].items() >= {"token_ids": [125, 877], "logprobs": [-1, -1], "versions": [0, 0]}.items()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "Bad body"),
        (b"[" * 100_000, 400, "Bad body"),
        (b'{"prompts": [[1]], "max_tokens": 5}', 400, "unknown field `max_tokens`"),
        (b'{"prompts": [[1], [1, "a"]]}', 400, "Prompt 1"),
        (msgspec.json.encode({"prompts": [[1]] * (MAX_PROMPTS_PER_CALL + 1)}), 400, str(MAX_PROMPTS_PER_CALL)),
        (None, 413, str(MAX_BODY_BYTES)),
    ],
    ids=["cut short", "deep", "unknown field", "bad id", "too many", "too large"],
)
async def test_a_bad_body_is_refused_with_its_cause(http, body, status, cause):
    reply = await http.post("/v1/generate", data=io.BytesIO(body or bytes(MAX_BODY_BYTES + 1)), headers=BEARER)
    assert reply.status == status
    assert cause in (await reply.json())["error"]["message"]


async def test_a_full_gateway_asks_for_a_retry_and_a_client_that_leaves_frees_it(http, backlog):
    first = asyncio.ensure_future(http.post("/v1/generate", json=ENDLESS, headers=BEARER))
    await until(lambda: backlog.full)
    reply = await http.post("/v1/generate", json=ENDLESS, headers=BEARER)
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    first.cancel()
    await until(lambda: backlog.samples == 0, timeout=10)


async def test_a_call_that_reconnects_under_its_key_replaces_its_old_work(http, backlog):
    for samples in (3, 4):
        socket = await http.ws_connect("/v1/samples?key=k", headers=BEARER)
        await socket.send_bytes(
            msgspec.msgpack.encode(Submit([AskMaker({"n": samples, "max_tokens": 90_000}).make(0, [1])[0]]))
        )
        await until(lambda samples=samples: backlog.samples == samples, timeout=10)
    assert backlog.samples == 4


async def test_a_bad_message_closes_the_socket_with_its_cause(http):
    socket = await http.ws_connect("/v1/samples", headers=BEARER)
    await socket.send_str("hello")
    replies = [reply async for frame in socket for reply in msgspec.msgpack.decode(frame.data, type=list[Reply])]
    assert isinstance(replies[-1], Closing)
    assert "Bad message" in replies[-1].failure.message


async def test_the_wanted_state_scales_the_fleet_but_cannot_change_its_model(fleet):
    headers = BEARER | {OPERATOR_HEADER: "proof"}
    async with TestClient(TestServer(build_app(fleet, TOKEN, roles=RoleTokens(operator="proof")))) as http:
        reply = await http.put("/v1/fleet", json={"spec": {"model": "other"}}, headers=headers)
        assert (reply.status, "model cannot change" in await reply.text()) == (400, True)
        await http.put("/v1/fleet", json={"spec": {"model": "simulated", "replicas": 3}}, headers=headers)
    await until(lambda: len(fleet.serving()) == 3, timeout=10)
