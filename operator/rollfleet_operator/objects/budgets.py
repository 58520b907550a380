"""Disruption budgets: a node drain takes one engine of a pool at a time, and waits for its replacement to serve."""

from rollfleet.manifest import PoolSpec
from rollfleet_operator.labels import ENGINE
from rollfleet_operator.objects.fleet import Fleet, Object


def disruption_budgets(fleet: Fleet) -> list[Object]:
    return [_budget(fleet, pool) for pool in fleet.pools]


def _budget(fleet: Fleet, pool: PoolSpec) -> Object:
    spec = {
        "selector": {"matchLabels": fleet.selector(ENGINE, pool.name)},
        # maxUnavailable needs an owner with a scale subresource, which a RayCluster lacks.
        "minAvailable": max(pool.replicas * pool.hosts_per_engine - 1, 0),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    # Neither name can hold a dot, so no two fleets share a budget's name.
    return fleet.new_object("policy/v1", "PodDisruptionBudget", f"{fleet.name}.{pool.name}", spec=spec)
