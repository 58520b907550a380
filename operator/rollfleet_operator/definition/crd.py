"""The RolloutCluster CustomResourceDefinition."""

from typing import Any

from rollfleet.manifest.cluster import GROUP, KIND, NAME_RULE, PLURAL, VERSION
from rollfleet.manifest.engine_args import WEIGHT_ARGUMENTS
from rollfleet.manifest.rules import VALIDATIONS
from rollfleet_operator.definition.schema import Schema, cluster_schema

_COLUMNS = [
    {"name": "Model", "type": "string", "jsonPath": ".spec.model"},
    {"name": "Engines", "type": "integer", "jsonPath": ".spec.replicas"},
    {"name": "Ready", "type": "integer", "jsonPath": ".status.readyReplicas"},
    {"name": "Version", "type": "integer", "jsonPath": ".status.version"},
    {"name": "Status", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].reason"},
    {"name": "URL", "type": "string", "jsonPath": ".status.url"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]
_BELONGS_TO_WEIGHTS = "the stored weights depend on it; create another RolloutCluster"
_HOLDS_WEIGHTS = "the stored weights would be left behind"


def custom_resource_definition() -> dict[str, Any]:
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["rfc"]},
            "scope": "Namespaced",
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "additionalPrinterColumns": _COLUMNS,
                    "subresources": {"status": {}, "scale": scale},
                    "schema": {"openAPIV3Schema": _root_schema()},
                }
            ],
        },
    }


def _root_schema() -> Schema:
    root = cluster_schema()
    spec, status = root["properties"]["spec"], root["properties"]["status"]
    del status["default"]
    status["properties"]["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    name = {"type": "string", VALIDATIONS: [NAME_RULE.validation()]}
    return root | {
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object", "properties": {"name": name}},
            "spec": spec,
            "status": status,
        },
        VALIDATIONS: _update_rules(),
    }


def _update_rules() -> list[dict[str, str]]:
    weights = ["model", *(f"engineArgs.{name}" for name in WEIGHT_ARGUMENTS)]
    store = ["weightStore.url", "weightStore.existingClaim", "weightStore.storageClassName"]
    return [
        *(_fixed(field, _BELONGS_TO_WEIGHTS) for field in weights),
        *(_fixed(field, _HOLDS_WEIGHTS) for field in store),
        _once_served(
            "lora",
            "!has(oldSelf.spec.lora) || (has(self.spec.lora) && self.spec.lora.maxRank >= oldSelf.spec.lora.maxRank)",
            "cannot be removed or given a lower maxRank once the fleet has served: stored adapters need it",
        ),
    ]


def _fixed(field: str, why: str) -> dict[str, str]:
    new, old = f"self.spec.{field}", f"oldSelf.spec.{field}"
    same = f"has({new}) == has({old}) && (!has({new}) || {new} == {old})"
    return _once_served(field, same, f"cannot change once the fleet has served: {why}")


def _once_served(field: str, rule: str, message: str) -> dict[str, str]:
    """Until the fleet has served, nothing is stored, and a typing mistake can be put right in place."""
    return {
        "rule": f"!has(oldSelf.status) || !has(oldSelf.status.version) || ({rule})",
        "message": message,
        "fieldPath": f".spec.{field}",
    }
