"""Whether a live object must be applied again, and whether it is ours to apply."""

import json
from copy import deepcopy
from typing import Any

from rollfleet_operator import labels
from rollfleet_operator.objects import Fleet, Object
from rollfleet_operator.objects.fleet import digest

_OWN_PLACEMENT = "rollfleet.dev/placement"


def stamped(wanted: Object) -> Object:
    """The digest shows when a field was dropped from the object, which `contains` cannot see."""
    return wanted | {"metadata": wanted["metadata"] | {"annotations": {labels.APPLIED: digest(wanted)}}}


def same_stamp(live: Object, wanted: Object) -> bool:
    return contains(live["metadata"].get("annotations"), wanted["metadata"]["annotations"])


def contains(live: Any, wanted: Any) -> bool:
    """The API server adds defaults and drops empty values; neither is a difference."""
    if live is None:
        return not wanted
    if isinstance(wanted, dict):
        return isinstance(live, dict) and all(contains(live.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return isinstance(live, list) and len(live) == len(wanted) and all(map(contains, live, wanted, strict=True))
    return bool(live == wanted)


def belongs_to(fleet: Fleet, live: Object) -> bool:
    """An object with our label and no owner is a retained volume, or was orphaned on purpose. It is taken back."""
    metadata = live["metadata"]
    owners = {owner["uid"] for owner in metadata.get("ownerReferences", [])}
    labelled = metadata.get("labels", {}).get(labels.FLEET) == fleet.name
    return "deletionTimestamp" not in metadata and (fleet.cluster.metadata.uid in owners if owners else labelled)


def with_admission(wanted: Object, live: Object | None) -> Object:
    """Keeps what Kueue wrote into a RayCluster's templates when it admitted it.

    `workerGroupSpecs` is replaced whole by an apply. Each template records its own placement, and whatever else the
    live one has is taken to be Kueue's.
    """
    wanted = deepcopy(wanted)
    admitted = _templates(live) if live else {}
    for name, template in _templates(wanted).items():
        own = _placement(template)
        template["metadata"].setdefault("annotations", {})[_OWN_PLACEMENT] = json.dumps(own, sort_keys=True)
        if name in admitted:
            _add_others(template, admitted[name])
    return wanted


def _templates(ray_cluster: Object) -> dict[str, Object]:
    groups = [ray_cluster["spec"]["headGroupSpec"], *ray_cluster["spec"].get("workerGroupSpecs", [])]
    return {group.get("groupName", ""): group["template"] for group in groups}


def _placement(template: Object) -> Object:
    metadata, spec = template.get("metadata", {}), template["spec"]
    return {
        "metadata": {field: list(metadata.get(field, {})) for field in ("labels", "annotations")},
        "spec": {field: list(spec.get(field, [])) for field in ("nodeSelector", "tolerations", "schedulingGates")},
    }


def _add_others(template: Object, live: Object) -> None:
    recorded = live.get("metadata", {}).get("annotations", {}).get(_OWN_PLACEMENT)
    for part, fields in (json.loads(recorded) if recorded else {}).items():
        for field, ours in fields.items():
            found = live[part].get(field)
            if isinstance(found, dict):
                others = {key: value for key, value in found.items() if key not in ours}
                template[part][field] = others | template[part].get(field, {})
            elif found:
                kept = template[part].setdefault(field, [])
                kept += [item for item in found if item not in ours and item not in kept]
