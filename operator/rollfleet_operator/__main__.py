"""The operator's program."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Set
from functools import partial
from typing import Annotated

import aiohttp
import typer
from kubernetes.aio import client, config

from rollfleet_operator import metrics
from rollfleet_operator.api import Api
from rollfleet_operator.leadership import while_leading
from rollfleet_operator.logs import log_as_json
from rollfleet_operator.objects import Defaults
from rollfleet_operator.reconcile import Outcome, reconcile
from rollfleet_operator.watches import watch
from rollfleet_operator.workers import Key, Workers

_CONCURRENT_PASSES = 32

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    namespace: Annotated[list[str] | None, typer.Option(help="A namespace to serve. Default: all of them.")] = None,
    gpu_image: Annotated[str, typer.Option(help="The runtime image for GPUs.")] = Defaults.gpu_image,
    cpu_image: Annotated[str, typer.Option(help="The runtime image for CPUs.")] = Defaults.cpu_image,
    prometheus_namespace: Annotated[
        str, typer.Option(help="The namespace that may scrape a fleet's pods.")
    ] = Defaults.prometheus_namespace,
    pod_monitor_labels: Annotated[
        str | None, typer.Option(help="Gives each fleet a PodMonitor with these labels, a JSON object.")
    ] = None,
    lease: Annotated[str, typer.Option(help="The Lease that replicas compete for.")] = "rollfleet",
    lease_namespace: Annotated[str, typer.Option(help="The Lease's namespace.")] = "default",
    host: Annotated[str, typer.Option(help="Where /healthz and /metrics are served.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="Their port.")] = 8080,
) -> None:
    """Run the Rollfleet operator, in a pod or against the current kubeconfig."""
    log_as_json()
    # Process 1 ignores SIGTERM unless it has a handler, and Kopf sets one only in the leader.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    defaults = Defaults(gpu_image, cpu_image, prometheus_namespace, json.loads(pod_monitor_labels or "null"))

    async def run() -> None:
        async with metrics.serving(host, port), await _connect() as connection:
            operate = partial(_operate, connection, defaults, namespace or [])
            await while_leading(Api(connection, lease_namespace), lease, operate)

    asyncio.run(run())


async def _connect() -> client.ApiClient:
    """In the order that Kopf logs in, so that both see one cluster."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config()
    else:
        await config.load_kube_config()
    return client.ApiClient()


async def _operate(connection: client.ApiClient, defaults: Defaults, namespaces: list[str]) -> None:
    slots = asyncio.Semaphore(_CONCURRENT_PASSES)

    async def reconciler(key: Key, last: Outcome) -> tuple[Outcome | None, Set[str]]:
        seen: set[str] = set()
        async with slots:
            return await reconcile(Api(connection, key[0], seen), gateways, defaults, key[1], last), seen

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as gateways:
        await watch(namespaces, Workers(reconciler))


if __name__ == "__main__":
    app()
