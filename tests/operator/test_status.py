"""What the user is told."""

from dataclasses import replace
from datetime import timedelta

import pytest

from rollfleet_operator.decisions.causes import Cause, find_cause
from rollfleet_operator.decisions.events import cause_in_events, laggards
from rollfleet_operator.decisions.pods import replicas_of
from rollfleet_operator.decisions.status import observed_status
from tests.operator.samples import EARLIER, LONG_AGO, NOW, built, engine, fleet_of, pod, report

FLEET = fleet_of(replicas=2)
RAY = {"metadata": {"creationTimestamp": LONG_AGO}, "status": {}}
PODS = [pod(FLEET, "a"), pod(FLEET, "b")]
BOTH = report(engine("a"), engine("b"), version=3)


def status(fleet, pods, answer, previous=None, now=NOW):
    if previous:
        fleet = replace(fleet, cluster=fleet.cluster.model_copy(update={"status": previous}))
    cause = find_cause(fleet, RAY, pods, answer, now)
    return observed_status(fleet, replicas_of(pods, answer), answer, stalled=cause, waiting=Cause("Away", ""), now=now)


def crashed(restarts, state=None, **ended):
    container = {"name": "engine", "ready": False, "restartCount": restarts, "state": state or {}}
    container["resources"] = {"limits": {"memory": "1Gi"}}
    return {"containerStatuses": [container | {"lastState": {"terminated": {"exitCode": 1} | ended}}]}


def waiting(reason):
    return {"initContainerStatuses": [{"name": "i", "image": "x:1", "state": {"waiting": {"reason": reason}}}]}


def unschedulable(message):
    return {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}


@pytest.mark.parametrize(
    ("fleet", "answer", "reason", "ready_available_stalled"),
    [
        (FLEET, BOTH, "Serving", "True True False"),
        (FLEET, report(engine("a"), engine("b", state="syncing")), "Starting", "False True False"),
        (FLEET, None, "Away", "False False False"),
        (fleet_of(replicas=1), BOTH, "ScalingDown", "False True False"),
        (fleet_of(replicas=2, engineArgs={"seed": 1}), BOTH, "Updating", "False True False"),
        (fleet_of(replicas=2, auxiliary=[{"name": "judge", "model": "m"}]), BOTH, "Starting", "False True False"),
        (fleet_of(replicas=2, suspend=True), BOTH, "Suspended", "False False False"),
        (
            FLEET,
            report(engine("a"), engine("b", state="failed", failures=1, reason="?")),
            "EngineFailed",
            "False True True",
        ),
    ],
)
def test_conditions(fleet, answer, reason, ready_available_stalled):
    conditions = status(fleet, PODS, answer).conditions
    assert (conditions[0].reason, " ".join(found.status for found in conditions)) == (reason, ready_available_stalled)


def test_time_alone_changes_nothing():
    first = status(FLEET, PODS, BOTH)
    assert status(FLEET, PODS, BOTH, first, NOW + timedelta(hours=1)) == first


def test_the_version_is_unset_until_the_fleet_serves_and_outlasts_the_gateway():
    assert status(FLEET, PODS, report(engine("a", state="starting"))).version is None
    assert status(FLEET, [], None, status(FLEET, PODS, BOTH)).version == 3


@pytest.mark.parametrize(
    ("observed", "reason"),
    [
        (unschedulable("0/2 nodes are available: 2 Insufficient nvidia.com/gpu."), "InsufficientGPUs"),
        (unschedulable("pod has unbound immediate PersistentVolumeClaims"), "Unschedulable"),
        (waiting("ImagePullBackOff"), "ImagePullFailed"),
        (waiting("CreateContainerConfigError"), "ContainerNotCreated"),
        (crashed(1, reason="OOMKilled"), "OutOfMemory"),
        (crashed(2, message="Traceback\nOSError: no config.json\n"), "BadModel"),
        (crashed(2), "ContainerFailing"),
        (crashed(2, exitCode=137), "OutOfMemory"),
        (crashed(1), None),
        (crashed(2, startedAt=LONG_AGO, finishedAt=EARLIER), None),
        (
            crashed(2, {"waiting": {"reason": "CrashLoopBackOff"}}, startedAt=LONG_AGO, finishedAt=EARLIER),
            "ContainerFailing",
        ),
        (waiting("PodInitializing"), None),
    ],
)
def test_a_pods_trouble_is_named(observed, reason):
    cause = find_cause(FLEET, RAY, [pod(FLEET, "a", **observed)], None, NOW)
    assert (cause and cause.reason) == reason
    assert find_cause(FLEET, RAY, [pod(FLEET, "a", deleted=EARLIER, **observed)], None, NOW) is None


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "OutOfMemory"),
        ("No available memory for the cache blocks.", "OutOfMemory"),
        ("To serve the model's max seq len, more KV cache is needed than the available KV cache memory", "OutOfMemory"),
        ("AsyncEngineArgs.__init__() got an unexpected keyword argument 'max_len'", "BadEngineArgument"),
        ("1 validation error for ModelConfig: User-specified max_model_len is greater", "BadEngineArgument"),
        ("1 validation error for ModelConfig: Invalid repository ID or local directory", "BadModel"),
    ],
)
def test_an_engines_error_is_named_and_quoted(error, reason):
    cause = find_cause(FLEET, RAY, PODS, report(engine("a", state="failed", failures=1, reason=error)), NOW)
    assert (cause.reason, error in cause.message) == (reason, True)


def test_a_ray_cluster_that_nothing_acts_on_or_whose_pods_are_refused():
    def reason(created, **fields):
        ray = {"kind": "RayCluster", "metadata": {"name": "a", "creationTimestamp": created}, **fields}
        cause = find_cause(FLEET, ray, [], None, NOW)
        return cause and cause.reason

    quota = {"type": "ReplicaFailure", "status": "True", "message": 'pods "x" is forbidden: exceeded quota'}
    assert (reason(EARLIER), reason(LONG_AGO), reason(LONG_AGO, status={})) == (None, "KubeRayMissing", None)
    assert reason(EARLIER, status={"conditions": [quota]}) == "PodsRefused"


def test_events_are_read_only_for_what_is_behind():
    (ray,), (gateway_set,) = built(FLEET, "RayCluster"), built(FLEET, "StatefulSet")
    ray["metadata"]["creationTimestamp"], gateway_set["status"] = LONG_AGO, {"observedGeneration": 1}
    head, gateway = pod(FLEET, "head", "head"), pod(FLEET, "gateway", "gateway")

    def unmounted(since):
        sandbox = {"type": "PodReadyToStartContainers", "status": "False", "lastTransitionTime": since}
        return pod(FLEET, "c", conditions=[sandbox])

    assert laggards(ray, gateway_set, [head, gateway, *PODS, unmounted(EARLIER)], NOW) == []
    assert laggards(ray, gateway_set, [head, *PODS], NOW) == [gateway_set]
    assert laggards(ray, gateway_set, [head, gateway, PODS[0]], NOW) == [ray]
    assert laggards(ray, gateway_set, [head, gateway, *PODS, unmounted(LONG_AGO)], NOW) == [unmounted(LONG_AGO).body]


@pytest.mark.parametrize(
    ("kind", "event", "reason"),
    [
        ("StatefulSet", "FailedCreate", "PodsRefused"),
        ("RayCluster", "FailedToCreateService", "ObjectRefused"),
        ("Pod", "FailedMount", "ContainerNotCreated"),
    ],
)
def test_a_warning_is_the_cause_until_a_later_event(kind, event, reason):
    subject = {"kind": kind, "metadata": {"name": "a"}}
    warning = {"type": "Warning", "reason": event, "message": "exceeded quota", "eventTime": LONG_AGO}
    success = {"type": "Normal", "reason": "Created", "lastTimestamp": EARLIER}
    cause = cause_in_events(subject, [warning])
    assert (cause.reason, "exceeded quota" in cause.message) == (reason, True)
    assert cause_in_events(subject, [warning, success]) is None
    assert cause_in_events(subject, [warning | {"series": {"lastObservedTime": NOW.isoformat()}}, success]) == cause
