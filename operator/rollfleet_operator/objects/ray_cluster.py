"""The RayCluster: a head, and for each pool a worker group with one pod for each host of each engine.

KubeRay pastes `rayStartParams` into a shell line unquoted. They hold only constants, numbers and the names of
variables, never text from a manifest.
"""

import json

from rollfleet.manifest import PoolSpec
from rollfleet.wire.status import POD_LABEL, REPLICA_LABEL
from rollfleet_operator import labels
from rollfleet_operator.labels import ENGINE, HEAD, RECEIVER
from rollfleet_operator.objects.configuration import RAY_BOOTSTRAP
from rollfleet_operator.objects.fleet import Fleet, GroupSize, Object, gpu_resource, group_name
from rollfleet_operator.objects.monitors import ray_metrics_access
from rollfleet_operator.objects.pods import (
    HOME,
    NO_GPUS,
    OBJECT_STORE_BYTES,
    from_field,
    layer,
    model_access,
    mount,
    pod_template,
    shared_memory,
)

_RAY_VERSION = "2.61.0"
_SCHEDULER_LABELS = ("kueue.x-k8s.io/", "volcano.sh/", "kai.scheduler/", "ray.io/")
_SHARED_MEMORY_GIB_PER_RANK = 2
_DRAIN_SECONDS = 120
_RAY_START = {"node-ip-address": "$ROLLFLEET_POD_IP", "object-store-memory": str(OBJECT_STORE_BYTES)}
_RAYLET_HEALTH = {"httpGet": {"path": "/api/healthz", "port": 52365}, "timeoutSeconds": 10}
# KubeRay's own probes wait 10 s before the first try and 10 minutes before giving up.
_PROBES = {
    "startupProbe": _RAYLET_HEALTH | {"periodSeconds": 2, "failureThreshold": 150},
    "readinessProbe": _RAYLET_HEALTH | {"periodSeconds": 5, "failureThreshold": 6},
    "livenessProbe": _RAYLET_HEALTH | {"periodSeconds": 10, "failureThreshold": 9},
}


def ray_cluster(fleet: Fleet) -> Object:
    spec: Object = {
        "rayVersion": _RAY_VERSION,
        "authOptions": {"mode": "token", "secretName": fleet.secret_name},
        "headGroupSpec": _head_group(fleet),
        "workerGroupSpecs": [_worker_group(fleet, pool) for pool in [*fleet.pools, fleet.receiver] if pool],
    }
    if not fleet.queued:
        spec["suspend"] = fleet.spec.suspend
    cluster = fleet.new_object("ray.io/v1", "RayCluster", fleet.name, spec=spec)
    given = fleet.cluster.metadata.labels
    cluster["metadata"]["labels"] |= {key: value for key, value in given.items() if key.startswith(_SCHEDULER_LABELS)}
    return cluster


def _head_group(fleet: Fleet) -> Object:
    head = fleet.spec.head
    # Ray's job API is part of its dashboard.
    takes_jobs = "true" if fleet.spec.colocate else "false"
    layers = [
        layer(HEAD, {"terminationGracePeriodSeconds": 5}, env=[NO_GPUS, *ray_metrics_access(fleet)], **_PROBES),
        shared_memory(HEAD, "1Gi"),
        # Without this file a head asks three cloud metadata addresses, even with usage statistics off.
        mount(
            HEAD, "ray", f"{HOME}/{RAY_BOOTSTRAP}", {"configMap": {"name": fleet.config_name}}, subPath=RAY_BOOTSTRAP
        ),
    ]
    return {
        "rayStartParams": _RAY_START | {"num-cpus": "0", "num-gpus": "0", "include-dashboard": takes_jobs},
        "template": pod_template(
            fleet,
            HEAD,
            fleet.image(fleet.pools[0]),
            layers,
            {"cpu": "500m", "memory": "2Gi"},
            head.resources,
            head.pod_template,
        ),
    }


def _worker_group(fleet: Fleet, pool: PoolSpec) -> Object:
    size = fleet.sizes.get(pool.name, GroupSize(pool.replicas))
    gpus = pool.ranks_per_host if pool.device == "gpu" else 0
    return {
        "groupName": group_name(pool),
        "replicas": size.replicas,
        "minReplicas": 0,
        "maxReplicas": 2**31 - 1,
        "numOfHosts": pool.hosts_per_engine,
        "scaleStrategy": {"workersToDelete": list(size.workers_to_delete)},
        "rayStartParams": _RAY_START | {"num-gpus": str(gpus)},
        "template": _engine_template(fleet, pool, gpus),
    }


def _node_labels(pool: PoolSpec, own_labels: dict[str, str]) -> list[Object]:
    """Labels on its Ray node tell the gateway what a pod is for. The kubelet fills in the variables."""
    replica = f"metadata.labels['{labels.RAY_REPLICA}']" if pool.hosts_per_engine > 1 else "metadata.name"
    values = own_labels | {POD_LABEL: "$(ROLLFLEET_POD)", REPLICA_LABEL: "$(ROLLFLEET_REPLICA)"}
    return [
        from_field("ROLLFLEET_POD", "metadata.name"),
        from_field("ROLLFLEET_REPLICA", replica),
        {"name": "RAY_OVERRIDE_LABELS", "value": json.dumps(values)},
    ]


def _engine_template(fleet: Fleet, pool: PoolSpec, gpus: int) -> Object:
    own_labels = {labels.POOL: pool.name, labels.REVISION: fleet.revision(pool)}
    env = [*_node_labels(pool, own_labels), {"name": "ROLLFLEET_URL", "value": fleet.url}, *ray_metrics_access(fleet)]
    if pool is fleet.receiver:
        own_labels = own_labels | {labels.ROLE: RECEIVER}
    pod = {"terminationGracePeriodSeconds": _DRAIN_SECONDS, "readinessGates": [{"conditionType": labels.SERVING}]}
    drain = {"preStop": {"exec": {"command": ["python", "-m", "rollfleet_operator.pod_drain"]}}}
    layers = [
        layer(ENGINE, env=env, **_PROBES),
        {} if pool is fleet.receiver else layer(ENGINE, pod, lifecycle=drain),
        _gpus(gpu_resource(pool), gpus) if gpus else layer(ENGINE, env=[NO_GPUS]),
        shared_memory(ENGINE, pool.shared_memory or f"{_SHARED_MEMORY_GIB_PER_RANK * pool.ranks_per_host}Gi"),
        *model_access(fleet, ENGINE),
    ]
    requests = {"cpu": str(pool.ranks_per_host), "memory": f"{4 * pool.ranks_per_host + 2}Gi"}
    return pod_template(
        fleet, ENGINE, fleet.image(pool), layers, requests, pool.resources, pool.pod_template, own_labels
    )


def _gpus(resource: str, count: int) -> Object:
    tolerations = [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}]
    amount = {resource: str(count)}
    return layer(ENGINE, {"tolerations": tolerations}, resources={"requests": amount, "limits": amount})
