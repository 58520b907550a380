"""The operator's own probe and metrics."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.aiohttp import make_aiohttp_handler

from rollfleet.manifest.status import Condition
from rollfleet_operator.decisions.retirement import REMOVAL_CAUSES

# Prometheus gives `namespace` to the scraped pod, which is the operator's.
_FLEET = ("fleet_namespace", "fleet")

RECONCILE_SECONDS = Histogram("rollfleet_operator_reconcile_seconds", "Time taken by one pass over one fleet.")
RECONCILE_ERRORS = Counter("rollfleet_operator_reconcile_errors", "Passes that failed and were tried again.")
LEADER = Gauge("rollfleet_operator_leader", "Whether this replica holds the Lease.")
PODS_REMOVED = Counter("rollfleet_operator_pods_removed", "Pods that the operator chose to remove.", [*_FLEET, "cause"])
_CONDITION = Gauge(
    "rollfleet_operator_fleet_condition",
    "1 for the present state of each of a fleet's conditions.",
    [*_FLEET, "condition", "status", "reason"],
)
_shown: dict[tuple[str, str], list[tuple[str, str, str]]] = {}


def show_conditions(fleet: tuple[str, str], conditions: Iterable[Condition]) -> None:
    _hide_conditions(fleet)
    _shown[fleet] = [(found.type, found.status, found.reason) for found in conditions]
    for state in _shown[fleet]:
        _CONDITION.labels(*fleet, *state).set(1)
    # A counter that first appears at 1 shows no increase.
    for cause in REMOVAL_CAUSES:
        PODS_REMOVED.labels(*fleet, cause.reason)


def forget(fleet: tuple[str, str]) -> None:
    _hide_conditions(fleet)
    for cause in REMOVAL_CAUSES:
        PODS_REMOVED.remove(*fleet, cause.reason)


def _hide_conditions(fleet: tuple[str, str]) -> None:
    for state in _shown.pop(fleet, []):
        _CONDITION.remove(*fleet, *state)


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
