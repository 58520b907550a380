"""Checks that hold both in Python and on the API server.

A rule keeps its CEL expression, its Python predicate and its one message together, so that `kubectl apply` and
`rollfleet validate` refuse the same manifests in the same words. Attach one to a type with `Annotated`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic.alias_generators import to_camel
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

VALIDATIONS = "x-kubernetes-validations"


class Section(BaseModel):
    """A part of the manifest. Attribute docstrings become the CRD's descriptions."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        strict=True,
        use_attribute_docstrings=True,
    )


@dataclass(frozen=True)
class Rule:
    message: str
    cel: str
    holds: Callable[[Any], object]

    def check(self, value: Any) -> Any:
        if not self.holds(value):
            raise PydanticCustomError("rule", "{message}", {"message": self.message})
        return value

    def validation(self) -> dict[str, str]:
        return {"rule": self.cel, "message": self.message}

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        described = handler(schema)
        return described | {VALIDATIONS: [*described.get(VALIDATIONS, []), self.validation()]}


def between(low: int, high: int) -> Rule:
    return Rule(f"must be from {low} to {high}", f"self >= {low} && self <= {high}", lambda value: low <= value <= high)


def matching(pattern: str, message: str) -> Rule:
    return Rule(message, f"self.matches(r'^(?:{pattern})$')", lambda value: re.fullmatch(pattern, value, re.ASCII))
