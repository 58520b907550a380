"""Causes that Kubernetes states only in Events: a refused pod or Service, a volume that cannot be mounted.

Events are costly to list, so they are read only for an object that is visibly behind.
"""

from datetime import datetime, timedelta

from rollfleet_operator import labels
from rollfleet_operator.decisions.causes import Cause, pods_refused
from rollfleet_operator.decisions.pods import Pod
from rollfleet_operator.objects import Object

_KUBERAY_START = timedelta(seconds=10)
# A kubelet often fails its first try at a mount.
_SANDBOX_START = timedelta(seconds=20)


def laggards(ray_cluster: Object, gateway_set: Object, pods: list[Pod], now: datetime) -> list[Object]:
    """The owners that lack pods, and the first pod that its node has not set up."""
    found = []
    gateways = sum(pod.role == labels.GATEWAY for pod in pods)
    workers = sum(group["replicas"] * group["numOfHosts"] for group in ray_cluster["spec"]["workerGroupSpecs"])
    created = datetime.fromisoformat(ray_cluster["metadata"]["creationTimestamp"])
    if len(pods) - gateways < 1 + workers and now - created > _KUBERAY_START:
        found.append(ray_cluster)
    if not gateways and "observedGeneration" in gateway_set.get("status", {}):
        found.append(gateway_set)
    return found + [pod.body for pod in pods if _lacks_sandbox(pod, now)][:1]


def _lacks_sandbox(pod: Pod, now: datetime) -> bool:
    sandbox = pod.condition("PodReadyToStartContainers")
    if pod.deadline or sandbox.get("status") != "False":
        return False
    return now - datetime.fromisoformat(sandbox["lastTransitionTime"]) > _SANDBOX_START


def cause_in_events(subject: Object, events: list[Object]) -> Cause | None:
    """A warning counts until something else is said about the same object."""
    latest = max(events, key=lambda event: (_last_seen(event), event["type"] != "Warning"), default=None)
    if latest is None or latest["type"] != "Warning":
        return None
    name, message = subject["metadata"]["name"], latest["message"]
    if subject["kind"] == "Pod":
        return Cause("ContainerNotCreated", f"Pod {name} cannot start: {message}")
    if latest["reason"] == "FailedCreate":
        return pods_refused(subject, message)
    # KubeRay keeps a condition about its pods, which unlike an Event is withdrawn.
    if "Pod" in latest["reason"]:
        return None
    return Cause("ObjectRefused", f"{subject['kind']} {name} cannot be acted on: {message}")


def _last_seen(event: Object) -> datetime:
    """KubeRay writes the newer kind of Event, and Kubernetes' own controllers the older."""
    repeated = event.get("series", {}).get("lastObservedTime")
    time = repeated or event.get("lastTimestamp") or event.get("eventTime") or event["metadata"]["creationTimestamp"]
    return datetime.fromisoformat(time)
