"""The Kubernetes objects that a RolloutCluster becomes. Every builder is a pure function of a `Fleet`."""

from rollfleet.manifest import RolloutCluster
from rollfleet_operator.objects.budgets import disruption_budgets
from rollfleet_operator.objects.claims import claims
from rollfleet_operator.objects.configuration import config_map
from rollfleet_operator.objects.fleet import Defaults, Fleet, Object
from rollfleet_operator.objects.gateway import gateway_set
from rollfleet_operator.objects.monitors import pod_monitors
from rollfleet_operator.objects.network import network_policy, service, trainer_policies
from rollfleet_operator.objects.ray_cluster import ray_cluster
from rollfleet_operator.objects.tokens import token_secret

__all__ = ["Defaults", "Fleet", "Object", "build_objects", "preview_objects"]


def build_objects(fleet: Fleet) -> list[Object]:
    """All but the token Secret, which is made once. Each object comes before those that use it."""
    return [
        network_policy(fleet),
        *trainer_policies(fleet),
        config_map(fleet),
        *claims(fleet),
        # Kueue would undo `suspend`, and gives the quota back only when the RayCluster is gone.
        *([] if fleet.queued and fleet.spec.suspend else [ray_cluster(fleet)]),
        service(fleet),
        gateway_set(fleet),
        *disruption_budgets(fleet),
        *pod_monitors(fleet),
    ]


def preview_objects(cluster: RolloutCluster) -> list[Object]:
    fleet = Fleet(cluster)
    return [token_secret(fleet, {}), *build_objects(fleet)]
