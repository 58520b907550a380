"""What the gateway decides by itself, on a simulated fleet: names, paths, pauses and the token."""

import asyncio
import os

import pytest
from aiohttp.test_utils import TestClient, TestServer

from rollfleet.errors import InvalidRequestError, NotFoundError
from rollfleet_runtime.compat.folders import shared_folder
from rollfleet_runtime.compat.names import Names
from rollfleet_runtime.compat.routes import Compat
from rollfleet_runtime.gateway.app import build_app
from rollfleet_runtime.gateway.backlog import Backlog
from tests.support.simulated_cluster import SimulatedCluster, simulated_fleet, spec_of, until


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared/step").mkdir(parents=True)
    (tmp_path / "shared-too").mkdir()
    (tmp_path / "shared-too/secret").touch()
    return tmp_path / "shared"


@pytest.fixture
async def scaled_to_zero(shared):
    spec = spec_of(replicas=0, sharedPaths=[str(shared)])
    async with simulated_fleet(spec, SimulatedCluster()) as fleet:
        compat = Compat(fleet, backlog := Backlog(), spec, shared.parent, "http://127.0.0.1", "token")
        server = TestServer(build_app(fleet, "token", compat.routes(), backlog))
        async with TestClient(server, headers={"Authorization": "Bearer token"}) as http:
            yield fleet, http
        await compat.close()


async def test_every_route_needs_the_token(scaled_to_zero):
    _, http = scaled_to_zero
    paths = {(route.method, route.resource.canonical) for route in http.app.router.routes()}
    for method, path in paths:
        reply = await http.request(method, path.format(name="x", session="x"), headers={"Authorization": "Bearer no"})
        assert (reply.status == 401) == (path not in ("/healthz", "/readyz")), path
    assert ("POST", "/v1/sessions/{session}/chat/completions") in paths


@pytest.mark.parametrize(
    ("request_line", "body", "status", "cause"),
    [
        ("GET /health", None, 503, "no ready engine"),
        ("GET /server_info", None, 503, "no ready engine"),
        ("POST /pause?mode=later", None, 400, "later"),
        ("POST /pause?wait=true", None, 400, "wait"),
        ("POST /pause", {"mode": "keep"}, 400, "query string"),
        ("POST /v1/sessions", {"ttl": 0}, 400, "ttl"),
        ("POST /update_weights", {"update_info": {}}, 400, "no NCCL"),
        ("POST /update_weights", {"weight_dir": "/a", "weight_version": 1}, 400, "weight_version"),
        ("POST /update_weights", {"weight_dir": "/elsewhere"}, 400, "sharedPaths"),
        ("POST /v1/load_lora_adapter", {"lora_name": "a", "lora_path": "org/hub-id"}, 400, "sharedPaths"),
        ("POST /v1/load_lora_adapter", {"lora_name": "policy", "lora_path": "/a"}, 400, "another name"),
        ("POST /v1/unload_lora_adapter", {"lora_name": "a"}, 404, "not loaded"),
    ],
)
async def test_a_refusal_names_its_cause(scaled_to_zero, request_line, body, status, cause):
    reply = await scaled_to_zero[1].request(*request_line.split(), json=body)
    assert reply.status == status
    assert cause in (await reply.json())["error"]["message"]


async def test_a_pause_holds_for_an_engine_that_joins_later(scaled_to_zero):
    fleet, http = scaled_to_zero
    assert (await http.post("/pause")).status == 200
    sampling = asyncio.create_task(http.post("/v1/generate", json={"prompts": [[1]], "sampling": {"max_tokens": 1}}))
    fleet.want(spec_of(replicas=1))
    await until(fleet.serving)
    await asyncio.sleep(0.2)
    assert fleet.router("policy").waiting == 1
    assert "/resume" in fleet.tick("policy").problem
    assert (await http.post("/resume")).status == 200
    assert (await sampling).status == 200


def test_a_folder_must_lie_inside_the_shared_paths(shared):
    (shared / "latest").symlink_to("step")
    (shared / "out").symlink_to("../shared-too")
    assert shared_folder(f"{shared}/latest/", [str(shared)]) == shared / "step"
    for named in (f"{shared}-too", f"{shared}/../shared-too", f"{shared}/out", f"{shared}/\0", "step"):
        with pytest.raises(InvalidRequestError, match="inside the manifest's sharedPaths"):
            shared_folder(named, [str(shared)])
    with pytest.raises(InvalidRequestError, match="none are set"):
        shared_folder(str(shared), [])
    with pytest.raises(NotFoundError, match="volume"):
        shared_folder(f"{shared}/missing", [str(shared)])


@pytest.mark.parametrize("make", [lambda path: path.symlink_to("../../shared-too/secret"), os.mkfifo])
def test_a_folder_holds_only_plain_shared_files(shared, make):
    make(shared / "step/model.safetensors")
    with pytest.raises(InvalidRequestError, match="not a plain file"):
        shared_folder(str(shared / "step"), [str(shared)])


def test_a_name_lasts_through_its_own_series_only(tmp_path):
    spec = spec_of(auxiliary=[{"name": "teacher", "model": "simulated"}, {"name": "judge", "model": "org/judge"}])
    pools = {pool.name: pool for pool in spec.pools()}
    names = Names(tmp_path / "names")
    names.add("run-v9", "/a")
    names.add("run-v10", "/b")
    asked = (None, "simulated", "run-v9", "teacher", "org/judge")
    found = [Names(tmp_path / "names").resolve(name, pools)[1].name for name in asked]
    assert found == ["policy", "policy", "policy", "teacher", "judge"]
    names.add("maths", "/c")
    with pytest.raises(NotFoundError, match="simulated, maths, teacher, judge"):
        names.resolve("run-v10", pools)
