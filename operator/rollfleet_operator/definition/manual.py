"""The manual's page on the manifest."""

import json
from collections.abc import Iterator

from rollfleet.manifest.pools import PoolSettings
from rollfleet.manifest.rules import VALIDATIONS
from rollfleet_operator.definition.crd import custom_resource_definition
from rollfleet_operator.definition.schema import Schema

_PAGE = """\
<!-- Generated from client/rollfleet/manifest by `make generate`. -->
# The manifest

A RolloutCluster describes one fleet. `kubectl apply -f` runs it on Kubernetes, and `rollfleet up` on one machine.

```yaml
apiVersion: rollfleet.dev/v1alpha1
kind: RolloutCluster
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B
  replicas: 4
  tensorParallelSize: 2
  engineArgs: {{max_model_len: 8192}}
  auxiliary:
    - {{name: judge, model: Qwen/Qwen3-32B, tensorParallelSize: 4}}
```

`rollfleet validate FILE` checks a file with no cluster, by the rules that the API server applies. `rollfleet render
FILE` prints the objects that it becomes. A file may be YAML or JSON, and may hold other documents too.
`kubectl explain rolloutcluster.spec` shows the same descriptions as this page.

`metadata.name` {name_rule}.

## spec

Fields about pods, volumes and Secrets do not apply to `rollfleet up`. An auxiliary pool also takes {pool_fields}.

| Field | Type | Default | Meaning |
| --- | --- | --- | --- |
{spec}

## Engine arguments that are refused

| Argument | Instead |
| --- | --- |
{reserved}

## Changes that are refused

| Field | Rule |
| --- | --- |
{updates}

## status

| Field | Type | Default | Meaning |
| --- | --- | --- | --- |
{status}
"""
_POOL_FIELDS = [str(field.alias) for field in PoolSettings.model_fields.values()]
# Their insides are Kubernetes' or vLLM's to document.
_OPAQUE = {"engineArgs", "podTemplate", "resources", "env", "volumes", "volumeMounts", "imagePullSecrets"}


def manifest_page() -> str:
    root = custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    fields = root["properties"]
    arguments = fields["spec"]["properties"]["engineArgs"]["properties"]
    return _PAGE.format(
        name_rule=fields["metadata"]["properties"]["name"][VALIDATIONS][0]["message"],
        pool_fields=", ".join(f"`{name}`" for name in _POOL_FIELDS),
        spec="\n".join(_rows(fields["spec"])),
        reserved="\n".join(
            f"| `{name}` | {argument['description'].removeprefix('Not allowed: ')} |"
            for name, argument in arguments.items()
            if VALIDATIONS in argument and "-" not in name
        ),
        updates="\n".join(f"| `{rule['fieldPath'][1:]}` | {rule['message']} |" for rule in root[VALIDATIONS]),
        status="\n".join(_rows(fields["status"])),
    )


def _rows(section: Schema, prefix: str = "") -> Iterator[str]:
    for name, field in section.get("properties", {}).items():
        if prefix == "auxiliary[]." and name in _POOL_FIELDS:
            continue
        kind = ", ".join(f"`{choice}`" for choice in field.get("enum", [])) or field["type"]
        yield f"| `{prefix}{name}` | {kind} | {_default(section, name)} | {_meaning(field)} |"
        if name not in _OPAQUE:
            yield from _rows(field.get("items", field), f"{prefix}{name}{'[]' if 'items' in field else ''}.")


def _default(section: Schema, name: str) -> str:
    if name in section.get("required", []):
        return "required"
    default = section["properties"][name].get("default")
    return "" if default in (None, {}, []) else f"`{json.dumps(default).strip(chr(34))}`"


def _meaning(field: Schema) -> str:
    ranges = [rule["message"] for rule in field.get(VALIDATIONS, []) if field["type"] == "integer"]
    return " ".join([field["description"], *(f"It {limit}." for limit in ranges)])
