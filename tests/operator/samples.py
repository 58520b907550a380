"""Manifests, pods and gateway reports for tests of the operator's decisions."""

from datetime import UTC, datetime

from rollfleet.manifest import parse_cluster
from rollfleet.wire.status import EngineStatus, FleetStatus
from rollfleet_operator import labels
from rollfleet_operator.decisions.pods import Pod
from rollfleet_operator.objects import Fleet, build_objects
from tests.operator.kubectl import manifest

NOW = datetime(2030, 1, 1, 12, tzinfo=UTC)
EARLIER = "2030-01-01T11:59:50Z"
LONG_AGO = "2030-01-01T11:00:00Z"

EVERYTHING = manifest(
    "everything",
    replicas=2,
    tensorParallelSize=4,
    pipelineParallelSize=2,
    hostsPerEngine=2,
    engineArgs={"max-model-len": 8192, "hf_overrides": {"rope": {"factor": 4.5}}, "dtype": "bfloat16"},
    gpuResourceName="amd.com/gpu",
    resources={"requests": {"cpu": "8000m"}, "limits": {"cpu": 16, "memory": "64Gi"}},
    podTemplate={
        "metadata": {"labels": {"team": "rl"}},
        "spec": {
            "nodeSelector": {"gpu": "large"},
            "containers": [{"name": "engine", "env": [{"name": "USER", "value": "me"}]}],
        },
    },
    lora={"maxRank": 8},
    rollout={"onWeightUpdate": "keep", "tokensPerChunk": 256},
    auxiliary=[{"name": "judge", "model": "org/judge", "device": "cpu", "sharedMemory": "512Mi"}],
    weightStore={"size": "1Ti", "storageClassName": "fast", "secretName": "store"},
    sharedPaths=["/data/runs"],
    image="example.com/runtime:1",
    imagePullSecrets=[{"name": "registry"}],
    env=[{"name": "A", "value": "1"}, {"name": "B", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
    volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    volumeMounts=[{"name": "data", "mountPath": "/data", "readOnly": True}],
    modelCache={"size": "500Gi"},
    hubTokenSecret={"name": "hub"},
    head={"podTemplate": {"spec": {"priorityClassName": ""}}},
    gateway={"resources": {"limits": {"cpu": "2000m", "memory": "1024Mi"}}},
)


def fleet_of(**spec):
    return Fleet(parse_cluster(manifest(**spec)))


def built(fleet, kind):
    return [body for body in build_objects(fleet) if body["kind"] == kind]


def templates(fleet):
    """By pool or role."""
    (ray,), (gateway,) = built(fleet, "RayCluster"), built(fleet, "StatefulSet")
    groups = {group["groupName"]: group["template"] for group in ray["spec"]["workerGroupSpecs"]}
    return groups | {"head": ray["spec"]["headGroupSpec"]["template"], "gateway": gateway["spec"]["template"]}


def pod(fleet, name, group="policy", *, replica=None, leaving=None, deleted=None, running=True, **status):
    own = templates(fleet)[group]["metadata"]["labels"]
    metadata = {
        "name": name,
        "creationTimestamp": LONG_AGO,
        "deletionTimestamp": deleted,
        "labels": own | {labels.RAY_GROUP: group, labels.RAY_REPLICA: replica or ""},
        "annotations": {labels.LEAVING: leaving or ""},
    }
    container = {"name": own[labels.ROLE], "state": {"running" if running else "waiting": {}}, "started": running}
    return Pod({"metadata": metadata, "status": {"containerStatuses": [container]} | status})


def engine(*pods, state="ready", **fields):
    return EngineStatus(name=pods[0], pool="policy", state=state, pods=list(pods), **fields)


def report(*engines, version=0, drained=()):
    ready = any(found.state == "ready" for found in engines)
    return FleetStatus(version=version, ready=ready, engines=list(engines), pools=[], drained=list(drained))
