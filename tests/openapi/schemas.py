"""Checks a value against the OpenAPI document."""

from jsonschema import Draft202012Validator

from rollfleet_runtime.openapi.document import document
from rollfleet_runtime.openapi.operations import SECTIONS

DESCRIBED = set().union(*SECTIONS.values())
DOCUMENT = document(DESCRIBED)


def mistakes(value, *steps):
    """What is wrong with `value` by the schema that lies at `steps` under the document's paths."""
    schema = DOCUMENT["paths"]
    for step in (*steps, "content", "application/json", "schema"):
        schema = schema[step]
    return [error.message for error in Draft202012Validator({**DOCUMENT, **schema}).iter_errors(value)]
