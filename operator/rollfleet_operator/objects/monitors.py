"""How Prometheus scrapes a fleet. A PodMonitor can send only a token of its own namespace, so each gateway has one."""

from rollfleet_operator import labels
from rollfleet_operator.objects.fleet import Fleet, Object
from rollfleet_operator.objects.tokens import METRICS_TOKEN


def ray_metrics_access(fleet: Fleet) -> list[Object]:
    """Variables for Ray's pods. Prometheus must not hold Ray's token, so the NetworkPolicy guards these metrics."""
    return [] if fleet.defaults.pod_monitor_labels is None else [{"name": "RAY_AUTH_SKIP_METRICS", "value": "1"}]


def pod_monitors(fleet: Fleet) -> list[Object]:
    if fleet.defaults.pod_monitor_labels is None:
        return []
    endpoint = {
        "port": "http",
        "authorization": {"credentials": {"name": fleet.secret_name, "key": METRICS_TOKEN}},
        "relabelings": [{"action": "replace", "targetLabel": "fleet", "replacement": fleet.name}],
    }
    spec = {"selector": {"matchLabels": fleet.selector(labels.GATEWAY)}, "podMetricsEndpoints": [endpoint]}
    monitor = fleet.new_object("monitoring.coreos.com/v1", "PodMonitor", f"{fleet.name}-gateway", spec=spec)
    monitor["metadata"]["labels"] = {**fleet.defaults.pod_monitor_labels, **monitor["metadata"]["labels"]}
    return [monitor]
