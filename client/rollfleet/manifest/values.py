"""The kinds of value that several fields share."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from rollfleet.manifest.rules import Rule, matching

FREE_FORM = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}

KubernetesObject = Annotated[dict[str, Any], WithJsonSchema(FREE_FORM)]

# Strings and lists under a rule have a length limit because the API server prices a rule by its largest input.
ObjectName = Annotated[
    str,
    Field(max_length=253),
    matching(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", "must be a Kubernetes name: lower-case letters, digits, '-' and '.'"),
]
Size = Annotated[
    str,
    Field(max_length=16),
    matching(r"[1-9][0-9]*(\.[0-9]+)?[MGTP]i?", "must be a size with a unit, such as 512Mi or 200Gi"),
]
Folder = Annotated[str, Field(max_length=1024), matching(r"/.*", "must be an absolute path")]
Image = Annotated[str, Field(max_length=512), matching(r"\S+", "must be an image name, with no spaces")]
Model = Annotated[
    str,
    Field(max_length=1024),
    matching(r"\S(.*\S)?", "must be a hub id or a folder, with no space at either end"),
]
ResourceName = Annotated[
    str,
    Field(max_length=253),
    matching(r"[a-z0-9][-a-z0-9.]*/[A-Za-z0-9][-A-Za-z0-9_.]*", "must be a resource name such as amd.com/gpu"),
]


def label_of(length: int) -> Rule:
    return matching(
        f"[a-z]([-a-z0-9]{{0,{length - 2}}}[a-z0-9])?",
        f"must be at most {length} lower-case letters, digits or '-', and start with a letter",
    )
