"""How Prometheus scrapes a gateway. A PodMonitor can send only a token of its own namespace, so each fleet has one."""

from rollfleet_operator import labels
from rollfleet_operator.objects.fleet import Fleet, Object
from rollfleet_operator.objects.tokens import METRICS_TOKEN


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
