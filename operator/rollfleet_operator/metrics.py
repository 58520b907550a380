"""The operator's own probe and metrics."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.aiohttp import make_aiohttp_handler

RECONCILE_SECONDS = Histogram("rollfleet_operator_reconcile_seconds", "Time taken by one pass over one fleet.")
RECONCILE_ERRORS = Counter("rollfleet_operator_reconcile_errors", "Passes that failed and were tried again.")
READY = Gauge("rollfleet_operator_fleet_ready", "Whether a fleet is Ready.", ["fleet_namespace", "fleet"])
LEADER = Gauge("rollfleet_operator_leader", "Whether this replica holds the Lease.")


@asynccontextmanager
async def serving(host: str, port: int) -> AsyncIterator[None]:
    """The probe is answered on the event loop, so it fails when that is stuck."""

    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    app = web.Application()
    app.add_routes([web.get("/healthz", healthy), web.get("/metrics", make_aiohttp_handler())])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
