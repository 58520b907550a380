"""The ConfigMap from which a gateway starts, so that it can restart while the operator is down."""

import msgspec

from rollfleet.wire.status import Wanted
from rollfleet_operator.objects.fleet import Fleet, Object

WANTED = "wanted.json"
RAY_BOOTSTRAP = "ray_bootstrap_config.yaml"


def config_map(fleet: Fleet) -> Object:
    data = {WANTED: msgspec.json.encode(wanted_fleet(fleet, []), order="sorted").decode(), RAY_BOOTSTRAP: "{}"}
    return fleet.new_object("v1", "ConfigMap", fleet.config_name, data=data)


def wanted_fleet(fleet: Fleet, drain: list[str]) -> Wanted:
    """Defaults are left out, so that a gateway of an older release meets no field that it does not know."""
    spec = fleet.spec.model_copy(update={"device": fleet.pools[0].device})
    return Wanted(spec=spec.model_dump(mode="json", exclude_defaults=True), revisions=fleet.revisions, drain=drain)
