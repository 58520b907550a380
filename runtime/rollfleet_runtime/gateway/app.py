"""The gateway's routes."""

from collections.abc import Iterable
from functools import partial

from aiohttp import web

from rollfleet.errors import UnavailableError
from rollfleet.manifest import RolloutClusterSpec, parse_cluster
from rollfleet.wire.limits import MAX_BODY_BYTES
from rollfleet.wire.samples import SAMPLES_PATH
from rollfleet.wire.status import Wanted
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.bodies import json_reply, read_json
from rollfleet_runtime.gateway.generate_route import generate
from rollfleet_runtime.gateway.middleware import RoleTokens, errors_as_json, operator_only, require_token
from rollfleet_runtime.gateway.monitoring_routes import monitoring_routes
from rollfleet_runtime.gateway.sample_socket import SampleSockets
from rollfleet_runtime.openapi.document import serve_document


def build_app(
    fleet: Fleet,
    token: str,
    more_routes: Iterable[web.AbstractRouteDef] = (),
    backlog: Backlog | None = None,
    roles: RoleTokens | None = None,
) -> web.Application:
    backlog, roles = backlog or Backlog(), roles or RoleTokens()
    sockets = SampleSockets(fleet, backlog)
    control = _Control(fleet)
    middlewares = [errors_as_json, require_token(token, {"/metrics": roles.metrics})]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    app.on_shutdown.append(sockets.hang_up)
    app.add_routes(
        [
            web.get("/healthz", control.health),
            web.get("/readyz", control.readiness),
            web.get("/openapi.json", serve_document),
            web.get("/v1/status", control.status),
            web.put("/v1/fleet", operator_only(roles.operator, control.want)),
            web.post("/v1/pods/{name}/drain", control.drain_pod),
            web.post("/v1/engines/{name}/drain", control.drain_engine),
            web.get(SAMPLES_PATH, sockets.serve),
            web.post("/v1/generate", partial(generate, fleet, backlog)),
            *monitoring_routes(fleet),
            *more_routes,
        ]
    )
    return app


def spec_of(wanted: Wanted) -> RolloutClusterSpec:
    manifest = {"apiVersion": "rollfleet.dev/v1alpha1", "kind": "RolloutCluster", "metadata": {"name": "fleet"}}
    return parse_cluster({**manifest, "spec": wanted.spec}).spec


class _Control:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(self, _: web.Request) -> web.Response:
        if self._fleet.problem() is not None:
            # This route is open, and causes may name paths and hosts.
            raise UnavailableError("The policy pool cannot sample yet. /v1/status says why.")
        return web.Response(text="ok\n")

    async def status(self, _: web.Request) -> web.Response:
        return json_reply(self._fleet.status())

    async def want(self, request: web.Request) -> web.Response:
        wanted = await read_json(request, Wanted)
        self._fleet.want(spec_of(wanted), wanted.revisions, wanted.drain)
        return await self.status(request)

    async def drain_pod(self, request: web.Request) -> web.Response:
        await self._fleet.drain_pod(request.match_info["name"])
        return await self.status(request)

    async def drain_engine(self, request: web.Request) -> web.Response:
        await self._fleet.drain_engine(request.match_info["name"])
        return await self.status(request)
