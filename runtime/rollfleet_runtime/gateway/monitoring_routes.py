"""/metrics, and a profile of one engine."""

import asyncio
import io
import zipfile
from typing import Annotated

from aiohttp import web
from msgspec import Meta
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from rollfleet.errors import InvalidRequestError, RollfleetError
from rollfleet.wire.limits import MAX_PROFILE_SECONDS, MAX_PROFILE_STEPS, PROFILE_SECONDS, PROFILE_STEPS
from rollfleet_runtime.fleet.cluster import EngineLostError
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.queries import Query, read_query
from rollfleet_runtime.metrics.gauges import Gauges


class ProfileQuery(Query):
    steps: Annotated[int, Meta(ge=1, le=MAX_PROFILE_STEPS)] = PROFILE_STEPS
    seconds: Annotated[int, Meta(ge=1, le=MAX_PROFILE_SECONDS)] = PROFILE_SECONDS


def monitoring_routes(fleet: Fleet) -> list[web.RouteDef]:
    registry = CollectorRegistry()
    registry.register(Gauges(fleet))
    registry.register(fleet.meters.registry)
    ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def profile(request: web.Request) -> web.Response:
        asked = await read_query(request, ProfileQuery)
        slot = fleet.roster.slot(name := request.match_info["name"])
        if slot.state != "ready" or slot.handle is None:
            raise InvalidRequestError(f"{name} is {slot.state}. Profile it when it is ready.")
        try:
            traces: list[bytes] = await slot.handle.call("profile", asked.steps, asked.seconds)
        except EngineLostError as error:
            # Not a 503, which a client would answer by profiling the replacement.
            raise RollfleetError(f"{name} could not be profiled: {error}") from None
        return web.Response(body=await asyncio.to_thread(_archive, name, traces), content_type="application/zip")

    return [web.get("/metrics", metrics), web.post("/v1/engines/{name}/profile", profile)]


def _archive(engine: str, traces: list[bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for rank, trace in enumerate(traces):
            archive.writestr(f"{engine}-rank{rank}.pt.trace.json.gz", trace)
    return buffer.getvalue()
