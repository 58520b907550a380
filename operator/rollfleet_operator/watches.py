"""Kopf's part: watch, and say which RolloutCluster each event is about.

Only event handlers are used. Kopf's other kinds write annotations and finalizers, and a finalizer would block deletion
while the operator is down.
"""

from typing import Any

import kopf

from rollfleet.manifest.cluster import KIND
from rollfleet_operator import labels
from rollfleet_operator.api import MANAGER, RESOURCES, version_of
from rollfleet_operator.workers import Workers

# Secrets are left out, so that the operator needs no right to list them, and PodMonitors, whose CRD may be absent.
_WATCHED = [kind for kind in RESOURCES if kind not in ("Secret", "PodMonitor", "Event", "Lease")]


async def watch(namespaces: list[str], workers: Workers) -> None:
    """Returns on SIGTERM or SIGINT."""
    registry = kopf.OperatorRegistry()
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning needs the right to watch CRDs and namespaces. If KubeRay comes later, pods and resyncs tell the rest.
    settings.scanning.disabled = True
    settings.watching.connect_timeout = 10

    async def on_event(event: Any, resource: kopf.Resource, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        name = metadata["name"] if resource.kind == KIND else metadata.get("labels", {}).get(labels.FLEET)
        if name:
            deleted = "/deleted" if event["type"] == "DELETED" else ""
            workers.notify((metadata["namespace"], name), version_of(event["object"]) + deleted)

    async def on_cleanup(**_: Any) -> None:
        await workers.close()

    kopf.on.cleanup(registry=registry)(on_cleanup)
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind in _WATCHED:
        resource = RESOURCES[kind]
        selector = (resource.group, resource.version, resource.plural)
        kopf.on.event(*selector, id=kind, registry=registry)(on_event)
        if kind != KIND:
            settings.watching.label_selectors[selector] = labels.FLEET
    # Kopf would look up the user's name for this, and a pod's user need not have one.
    identity: Any = MANAGER
    await kopf.operator(
        identity=identity,
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
    )
