"""Every route that makes the fleet look like one vLLM server."""

from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from rollfleet.errors import RollfleetError, UnavailableError
from rollfleet.manifest import RolloutClusterSpec
from rollfleet_runtime.compat.children import Child
from rollfleet_runtime.compat.control_routes import ControlRoutes
from rollfleet_runtime.compat.folder_routes import FolderRoutes, Receiver
from rollfleet_runtime.compat.information_routes import InformationRoutes
from rollfleet_runtime.compat.names import Names
from rollfleet_runtime.compat.replies import error_body
from rollfleet_runtime.compat.sampling_routes import SamplingRoutes
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.backlog import Backlog


class Compat:
    def __init__(
        self,
        fleet: Fleet,
        backlog: Backlog,
        spec: RolloutClusterSpec,
        state_dir: Path,
        url: str,
        token: str,
        receive: Receiver | None = None,
    ) -> None:
        """`receive` takes the `update_info` of an NCCL broadcast, in a fleet that has a receiver for those."""
        names = Names(state_dir / "adapters.json")
        sampling = SamplingRoutes(fleet, backlog, names)
        publisher = Child("publisher", {"ROLLFLEET_URL": url, "ROLLFLEET_TOKEN": token, "CUDA_VISIBLE_DEVICES": ""})
        self._children = (sampling.translator, publisher)
        self._routes = [
            *sampling.routes(),
            *InformationRoutes(fleet, names, spec.lora.max_rank if spec.lora else None, receive is not None).routes(),
            *ControlRoutes(fleet, sampling.abort_policy).routes(),
            *FolderRoutes(fleet, names, spec.shared_paths, publisher, receive).routes(),
        ]

    def routes(self) -> list[web.RouteDef]:
        return [web.route(each.method, each.path, partial(_with_stock_errors, each.handler)) for each in self._routes]

    async def close(self) -> None:
        for child in self._children:
            await child.close()


async def _with_stock_errors(handler: Handler, request: web.Request) -> web.StreamResponse:
    try:
        return await handler(request)
    except RollfleetError as error:
        headers = {"Retry-After": "1"} if isinstance(error, UnavailableError) else None
        return web.Response(
            body=error_body(error), status=error.status, content_type="application/json", headers=headers
        )
