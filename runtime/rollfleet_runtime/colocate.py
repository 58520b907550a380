"""For a trainer that runs as a Ray job on a fleet's cluster, and shares its engines' GPUs."""

from contextlib import suppress
from itertools import count
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollfleet.manifest import POLICY
from rollfleet.wire.status import FleetStatus

# Ray only keeps count by this. Memory is shared by taking turns.
_SHARE = 0.5


def engine_bundles(status: FleetStatus, pool: str = POLICY) -> list[dict[str, Any]]:
    """Ray options for each rank of each engine, in order. An actor or task that is given them runs on that rank's GPU.

    The job must be in Ray's namespace "rollfleet".
    """
    options = []
    for engine in status.engines:
        with suppress(ValueError):  # The engine has no more hosts.
            for host in count() if engine.pool == pool else ():
                group = ray.util.get_placement_group(f"{engine.name}/{host}")
                for index, bundle in enumerate(group.bundle_specs):
                    placed = PlacementGroupSchedulingStrategy(group, index)
                    options.append(
                        {"scheduling_strategy": placed, "num_cpus": 0, "num_gpus": _SHARE * bundle.get("GPU", 0)}
                    )
    return options
