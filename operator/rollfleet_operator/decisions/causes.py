"""Why a fleet is stuck, in the words of whichever part knows: the scheduler, a kubelet, KubeRay or the gateway."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from rollfleet.wire.status import FleetStatus
from rollfleet_operator import labels
from rollfleet_operator.decisions.pods import Pod, find_condition
from rollfleet_operator.objects import Fleet, Object
from rollfleet_operator.objects.fleet import gpu_resource

_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_CREATE_FAILURES = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
_KUBERAY_PATIENCE = timedelta(seconds=30)
# A container that ran for longer was restarted by something else, such as the loss of the head.
_SHORT_LIFE = timedelta(minutes=5)
_KILLED = 137
# The first that matches an error's text names it.
_FAILURES = {
    "OutOfMemory": r"out of memory|OutOfMemory|(free|available|no available) (kv cache )?memory|OOMKilled",
    "BadEngineArgument": r"engineArgs|unexpected keyword argument|validation errors? for (?!ModelConfig)|max_model_len",
    "WeightStoreRefused": r"StoreError|weight store",
    "BadModel": r"config\.json|repo(sitory)?[ _](id|not found)|ModelConfig|model architectures|gated|the model\b",
}


@dataclass(frozen=True)
class Cause:
    reason: str
    message: str


KUBERAY_MISSING = Cause(
    "KubeRayMissing", "This cluster has no RayCluster resource. Install KubeRay 1.7 or later from its Helm chart."
)


def find_cause(
    fleet: Fleet,
    ray_cluster: Object,
    pods: list[Pod],
    report: FleetStatus | None,
    now: datetime,
    from_events: Iterable[Cause] = (),
) -> Cause | None:
    """The cause nearest the root comes first."""
    living = sorted((pod for pod in pods if not pod.deadline), key=lambda pod: (pod.role != labels.HEAD, pod.name))
    causes = [
        *_refused_ray_pods(ray_cluster),
        *(cause for pod in living for cause in _pod_causes(fleet, pod)),
        *from_events,
        *_kuberay_silent(ray_cluster, now),
        *_engine_causes(report),
    ]
    return next(iter(causes), None)


def failure(text: str, subject: str, otherwise: str) -> Cause:
    reason = next((name for name, pattern in _FAILURES.items() if re.search(pattern, text, re.IGNORECASE)), otherwise)
    return Cause(reason, f"{subject}: {text}")


def pods_refused(owner: Object, message: str) -> Cause:
    # Each try has a new pod name, which would make a new message each time.
    why = re.sub(r'(?si)^.*\bpods? "[^"]*" is ', "", message)
    return Cause("PodsRefused", f"A pod of {owner['kind']} {owner['metadata']['name']} was refused: {why}")


def _refused_ray_pods(ray_cluster: Object) -> Iterator[Cause]:
    refusal = find_condition(ray_cluster, "ReplicaFailure")
    if refusal.get("status") == "True":
        yield pods_refused(ray_cluster, refusal["message"])


def _kuberay_silent(ray_cluster: Object, now: datetime) -> Iterator[Cause]:
    age = now - datetime.fromisoformat(ray_cluster["metadata"]["creationTimestamp"])
    if "status" not in ray_cluster and age > _KUBERAY_PATIENCE:
        yield Cause(
            "KubeRayMissing",
            "KubeRay has not acted on the RayCluster. Check that its operator runs and watches this namespace, "
            "and see the RayCluster's events.",
        )


def _pod_causes(fleet: Fleet, pod: Pod) -> Iterator[Cause]:
    scheduled = pod.condition("PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        message = scheduled.get("message", "").partition(" preemption:")[0]
        gpus = {f"Insufficient {gpu_resource(pool)}" for pool in fleet.pools}
        reason = "InsufficientGPUs" if any(shortage in message for shortage in gpus) else "Unschedulable"
        yield Cause(reason, f"Pod {pod.name} cannot be scheduled: {message}")
    for container in pod.status.get("initContainerStatuses", []) + pod.status.get("containerStatuses", []):
        yield from _container_causes(pod, container)


def _container_causes(pod: Pod, container: Object) -> Iterator[Cause]:
    state = container["state"]
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _PULL_FAILURES:
        yield Cause("ImagePullFailed", f"Pod {pod.name} cannot pull {container['image']}; see the pod's events.")
    if waiting.get("reason") in _CREATE_FAILURES:
        yield Cause("ContainerNotCreated", f"Pod {pod.name} cannot start: {waiting.get('message')}")
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended or not ended["exitCode"] or container["ready"]:
        return
    subject = f"Container {container['name']} of pod {pod.name}"
    if ended.get("reason") == "OOMKilled":
        yield Cause("OutOfMemory", f"{subject} ran out of memory. Raise its memory limit.")
    elif container["restartCount"] > 1 and (waiting or _lifetime(ended) < _SHORT_LIFE):
        # Not every container runtime reports the kernel's kill as OOMKilled.
        if ended["exitCode"] == _KILLED and (limit := container.get("resources", {}).get("limits", {}).get("memory")):
            yield Cause("OutOfMemory", f"{subject} keeps being killed, most likely at its memory limit of {limit}.")
        lines = ended.get("message", "").strip().splitlines() or [f"exit code {ended['exitCode']}"]
        yield failure(lines[-1], f"{subject} keeps failing", "ContainerFailing")


def _lifetime(ended: Object) -> timedelta:
    times = [datetime.fromisoformat(ended[key]) for key in ("startedAt", "finishedAt") if ended.get(key)]
    return times[-1] - times[0] if times else timedelta()


def _engine_causes(report: FleetStatus | None) -> Iterator[Cause]:
    for engine in report.engines if report else []:
        if engine.failures and engine.reason and engine.state != "ready":
            yield failure(engine.reason, f"Engine {engine.name} cannot start", "EngineFailed")
