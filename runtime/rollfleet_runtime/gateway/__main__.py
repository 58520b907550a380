"""The gateway program. Stopping it leaves the engines running, and the next gateway adopts them."""

import argparse
import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import msgspec
import ray
from aiohttp import web

from rollfleet.errors import AuthenticationError, RollfleetError
from rollfleet.wire.status import Wanted
from rollfleet_runtime.compat.routes import Compat
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.fleet.ray_cluster import NAMESPACE, RayCluster
from rollfleet_runtime.fleet.ray_logs import relay_engine_logs
from rollfleet_runtime.fleet.roster import Roster
from rollfleet_runtime.gateway import REFUSED_EXIT_CODE, tune_garbage_collector
from rollfleet_runtime.gateway.app import build_app, spec_of
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.middleware import RoleTokens
from rollfleet_runtime.gateway.weight_routes import weight_routes
from rollfleet_runtime.handover.routes import handover_routes
from rollfleet_runtime.logs import configure_logging
from rollfleet_runtime.metrics.meters import Meters
from rollfleet_runtime.nccl.routes import Broadcasts
from rollfleet_runtime.sleep.pools import Sleep
from rollfleet_runtime.sleep.routes import sleep_routes
from rollfleet_runtime.weights.service import WeightService

_EXIT_S = 15


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The token comes from ROLLFLEET_TOKEN.")
    parser.add_argument("--wanted", type=Path, required=True, help="JSON, as in the body of PUT /v1/fleet")
    parser.add_argument("--state-dir", type=Path, required=True, help="holds the weight store")
    parser.add_argument("--ray-address", required=True)
    parser.add_argument("--url", required=True, help="how engines reach this gateway")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--listen-fd", type=int, help="an inherited socket to serve on, in place of host and port")
    parser.add_argument("--attached", action="store_true", help="stop, engines included, when standard input closes")
    return parser.parse_args()


async def serve(options: argparse.Namespace, token: str) -> None:
    wanted = msgspec.json.decode(options.wanted.read_bytes(), type=Wanted)
    spec = spec_of(wanted)
    roster, meters = Roster(), Meters()
    async with AsyncExitStack() as cleanup:
        weights = await WeightService.open(
            spec, options.state_dir, options.url, token, roster.awake, roster.asleep, meters.note_version
        )
        cleanup.push_async_callback(weights.close)
        fleet = Fleet(spec, RayCluster(), roster, weights, meters, os.environ.get("ROLLFLEET_STANDBY") != "0")
        fleet.want(spec, wanted.revisions, wanted.drain)
        sleep = Sleep(fleet, weights)
        await fleet.adopt()
        stop = _stop_request(options.attached)
        cleanup.push_async_callback(lambda: fleet.close(stop_engines=stop.done() and stop.result()))
        broadcasts = Broadcasts(spec.nccl is not None, options.url, token)
        receive = broadcasts.receive if spec.nccl else None
        compat = Compat(fleet, backlog := Backlog(), spec, options.state_dir, options.url, token, receive)
        cleanup.push_async_callback(compat.close)
        routes = [*weight_routes(weights), *handover_routes(options.url, token), *compat.routes()]
        routes += [*sleep_routes(sleep, spec.sleep_mode), *broadcasts.routes()]
        roles = RoleTokens(os.environ.get("ROLLFLEET_METRICS_TOKEN"), os.environ.get("ROLLFLEET_OPERATOR_TOKEN"))
        app = build_app(fleet, token, routes, backlog, roles)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        if options.listen_fd is None:
            await web.TCPSite(runner, options.host, options.port, backlog=4096).start()
        else:
            await web.SockSite(runner, socket.socket(fileno=options.listen_fd), backlog=4096).start()
        running = asyncio.create_task(fleet.run())
        cleanup.callback(running.cancel)
        cleanup.callback(asyncio.create_task(sleep.run()).cancel)
        endings: list[asyncio.Future[Any]] = [running, asyncio.shield(stop)]
        await next(asyncio.as_completed(endings))


def _stop_request(attached: bool) -> asyncio.Future[bool]:
    """Resolves, when the gateway must stop, to whether its engines must too."""
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[bool] = loop.create_future()

    def request(with_engines: bool) -> None:
        if with_engines:
            loop.remove_reader(sys.stdin)
        if not stop.done():
            # Calls to a Ray that has died would hold the exit up for minutes.
            signal.alarm(_EXIT_S)
            stop.set_result(with_engines)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, request, False)
    if attached:
        loop.add_reader(sys.stdin, request, True)
    return stop


def main() -> None:
    options = parse_arguments()
    try:
        configure_logging()
        if not (token := os.environ.get("ROLLFLEET_TOKEN", "").strip()):
            raise AuthenticationError("ROLLFLEET_TOKEN is not set.")
        ray.init(options.ray_address, namespace=NAMESPACE, logging_level=logging.WARNING)
        relay_engine_logs()
        tune_garbage_collector()
        asyncio.run(serve(options, token))
    except RollfleetError as error:
        ray.shutdown()
        # Not a log record: the operator shows a failed pod's last line in the fleet's condition.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(REFUSED_EXIT_CODE)


if __name__ == "__main__":
    main()
