"""How a fleet is reached, and by whom."""

from collections.abc import Mapping

from rollfleet_operator.labels import GATEWAY, HEAD, RECEIVER
from rollfleet_operator.objects.fleet import GATEWAY_PORT, Fleet, Object

_RAY_METRICS_PORT = 8080
_RAY_JOBS_PORT = 8265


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


def trainer_policies(fleet: Fleet) -> list[Object]:
    """NCCL picks its own ports, so the receiver has all of them open."""
    doors = [(RECEIVER, fleet.spec.nccl, {}), (HEAD, fleet.spec.colocate, {"port": _RAY_JOBS_PORT})]
    return [
        _open_to(fleet, role, access.trainer_pods, port)
        for role, access, port in doors
        if access and access.trainer_pods
    ]


def _open_to(fleet: Fleet, role: str, trainers: dict[str, str], port: Mapping[str, int]) -> Object:
    rule = {"from": [{"podSelector": {"matchLabels": trainers}}], "ports": [{"protocol": "TCP", **port}]}
    spec = {"podSelector": {"matchLabels": fleet.selector(role)}, "policyTypes": ["Ingress"], "ingress": [rule]}
    return fleet.new_object("networking.k8s.io/v1", "NetworkPolicy", f"{fleet.name}.{role}", spec=spec)
