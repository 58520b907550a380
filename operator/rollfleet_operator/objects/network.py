"""How a fleet is reached, and by whom."""

from rollfleet_operator.labels import GATEWAY
from rollfleet_operator.objects.fleet import GATEWAY_PORT, Fleet, Object

_RAY_METRICS_PORT = 8080


def service(fleet: Fleet) -> Object:
    port = {"name": "http", "port": GATEWAY_PORT, "targetPort": GATEWAY_PORT, "appProtocol": "http"}
    return fleet.new_object("v1", "Service", fleet.name, spec={"selector": fleet.selector(GATEWAY), "ports": [port]})


def network_policy(fleet: Fleet) -> Object:
    own_pods = {"matchLabels": fleet.selector()}
    prometheus = {"matchLabels": {"kubernetes.io/metadata.name": fleet.defaults.prometheus_namespace}}
    ingress = [
        {"from": [{"podSelector": own_pods}]},
        {"ports": [{"protocol": "TCP", "port": GATEWAY_PORT}]},
        {"from": [{"namespaceSelector": prometheus}], "ports": [{"protocol": "TCP", "port": _RAY_METRICS_PORT}]},
    ]
    spec = {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": ingress}
    return fleet.new_object("networking.k8s.io/v1", "NetworkPolicy", fleet.name, spec=spec)
