"""Turns pydantic's JSON Schema into the structural schema that the API server accepts."""

from typing import Any

from rollfleet.manifest import RolloutCluster

Schema = dict[str, Any]


def cluster_schema() -> Schema:
    schema = RolloutCluster.model_json_schema()
    definitions = schema.pop("$defs")
    return _structural(schema, definitions)


def _structural(node: Schema, definitions: dict[str, Schema]) -> Schema:
    """References are inlined, and a field that may be null becomes one that may be absent."""
    node = {key: value for key, value in node.items() if key != "title" and value is not None}
    if "anyOf" in node:
        (inner,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        return _structural(inner | node, definitions)
    if "$ref" in node:
        return _structural(definitions[node.pop("$ref").rpartition("/")[2]] | node, definitions)

    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if isinstance(node.get("default"), dict):
        # The API server fills in a section's own defaults.
        node["default"] = {}
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    if "properties" in node:
        node["properties"] = {name: _structural(field, definitions) for name, field in node["properties"].items()}
    match node.pop("additionalProperties", False):
        case True:
            node["x-kubernetes-preserve-unknown-fields"] = True
        case dict(values):
            node["additionalProperties"] = _structural(values, definitions)
    return node
