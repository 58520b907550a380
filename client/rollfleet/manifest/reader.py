"""Reads RolloutClusters from YAML or JSON, and words their mistakes as the API server does."""

from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollfleet.errors import ManifestError
from rollfleet.manifest.cluster import KIND, RolloutCluster
from rollfleet.manifest.documents import load_documents

_TYPES = {
    "int_type": "integer",
    "string_type": "string",
    "bool_type": "boolean",
    "list_type": "array",
    "dict_type": "object",
    "model_type": "object",
}


def read_manifest(path: str | Path) -> RolloutCluster:
    """The one RolloutCluster in a file. Documents of other kinds are passed over."""
    first, *others = read_manifests(path)
    if others:
        names = ", ".join(cluster.metadata.name for cluster in (first, *others))
        raise ManifestError(f"{path} holds several RolloutClusters ({names}); give a file with one")
    return first


def read_manifests(path: str | Path) -> list[RolloutCluster]:
    """Every RolloutCluster in a file; there is at least one."""
    try:
        with Path(path).open("rb") as stream:
            documents = list(_flatten(load_documents(stream)))
        clusters = [parse_cluster(document) for document in documents if document.get("kind") == KIND]
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror}") from error
    except RecursionError, OverflowError:
        raise ManifestError(f"{path} is too large or too deep for a manifest") from None
    except yaml.YAMLError as error:
        raise ManifestError(f"{path} is not valid YAML or JSON: {error}") from error
    except ManifestError as error:
        raise ManifestError(f"{path}: {error}") from error
    if not clusters:
        kinds = ", ".join(str(document.get("kind", "a document with no kind")) for document in documents)
        raise ManifestError(f"{path} holds no document with `kind: {KIND}` (found: {kinds or 'nothing'})")
    return clusters


def parse_cluster(document: dict[str, Any]) -> RolloutCluster:
    try:
        return RolloutCluster.model_validate(_without_nulls(document), by_name=False)
    except ValidationError as error:
        problems = "".join(f"\n  {_describe(problem)}" for problem in error.errors())
        raise ManifestError(f"the {KIND} is invalid:{problems}") from None


def _flatten(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if not isinstance(document, dict):
            raise ManifestError(f"expected a Kubernetes object, with apiVersion and kind, but found {document!r:.60}")
        items = document.get("items")
        yield from _flatten(items) if isinstance(items, list) else [document]


def _without_nulls(value: Any) -> Any:
    """A key with nothing after it is unset, as it is for kubectl."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _describe(problem: ErrorDetails) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"]).lstrip(".")
    context = problem.get("ctx", {})
    match problem["type"]:
        case "extra_forbidden":
            return f'unknown field "{path}"{_suggestion(str(problem["loc"][-1]))}'
        case "missing":
            return f"{path}: Required value"
        case "literal_error":
            supported = context["expected"].replace(" or ", ", ").replace("'", '"')
            return f'{path}: Unsupported value: "{problem["input"]}": supported values: {supported}'
        case "string_too_long":
            return f"{path}: Too long: may not be more than {context['max_length']} bytes"
        case "too_long":
            return f"{path}: Too many: {context['actual_length']}: must have at most {context['max_length']} items"
        case kind if kind in _TYPES:
            return f"{path}: must be of type {_TYPES[kind]}, not {problem['input']!r:.60}"
        case _:
            return f"{path}: {problem['msg']}"


def _suggestion(unknown: str) -> str:
    sections = RolloutCluster.model_json_schema()["$defs"].values()
    known = {name for section in sections for name in section["properties"]}
    if unknown in known:
        return "; it belongs in another section, so check its indentation"
    return "".join(f"; did you mean {name}?" for name in get_close_matches(unknown, known, n=1))
