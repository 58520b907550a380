"""Turns the table of operations into an OpenAPI 3.1 document."""

import re
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web

from rollfleet.errors import RollfleetError
from rollfleet.manifest import RolloutClusterSpec
from rollfleet.wire.failure import ErrorReply
from rollfleet.wire.sampling import Sampling
from rollfleet_runtime.gateway.bodies import json_reply
from rollfleet_runtime.gateway.middleware import OPEN_PATHS
from rollfleet_runtime.openapi.operation import Operation, Raw
from rollfleet_runtime.openapi.operations import PATH_PARAMETERS, SECTIONS

_REFERENCE = "#/components/schemas/{name}"
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "The fleet's token."},
    "basic": {"type": "http", "scheme": "basic", "description": "Any user, and the fleet's token as the password."},
}

Json = dict[str, Any]


async def serve_document(request: web.Request) -> web.Response:
    return json_reply(document(registered_routes(request.app)))


def registered_routes(app: web.Application) -> set[str]:
    """As "METHOD /path". aiohttp adds HEAD to each GET by itself."""
    routes = app.router.routes()
    return {
        f"{route.method} {route.resource.canonical}" for route in routes if route.resource and route.method != "HEAD"
    }


def document(routes: set[str]) -> Json:
    if missing := routes.difference(*SECTIONS.values()):
        raise RollfleetError(f"Add a line to openapi/operations.py for {', '.join(sorted(missing))}.")
    schemas = _Schemas()
    paths: dict[str, Json] = {}
    for section, operations in SECTIONS.items():
        for route, operation in operations.items():
            if route in routes:
                method, path = route.lower().split()
                described = _describe(path, operation, schemas)
                name = "_".join(re.findall("[a-z0-9]+", route.lower()))
                paths.setdefault(path, {})[method] = {"operationId": name, "tags": [section], **described}
    failure = {"description": "A failure. After a 503, try again.", "content": schemas.content(ErrorReply)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Rollfleet", "version": version("rollfleet")},
        "security": [{name: []} for name in _SCHEMES],
        "tags": [{"name": section} for section in SECTIONS],
        "paths": paths,
        "components": {"schemas": schemas.named, "responses": {"Failure": failure}, "securitySchemes": _SCHEMES},
    }


class _Schemas:
    """JSON schemas of types. It collects the named ones that they refer to."""

    def __init__(self) -> None:
        # Two bodies hold these as plain dicts, which are checked later, and name them by reference.
        spec = RolloutClusterSpec.model_json_schema(ref_template=_REFERENCE.format(name="{model}"))
        self.named: dict[str, Json] = {**spec.pop("$defs"), RolloutClusterSpec.__name__: spec}
        self.of(Sampling)

    def of(self, shape: Any) -> Json:
        (schema,), named = msgspec.json.schema_components([shape], schema_hook=_array, ref_template=_REFERENCE)
        for name, definition in named.items():
            if self.named.setdefault(name, definition) != definition:
                raise TypeError(f"Two different types are named {name}. Rename one.")
        return schema

    def content(self, shape: Any) -> Json:
        return {shape.media_type: {}} if isinstance(shape, Raw) else {"application/json": {"schema": self.of(shape)}}


def _describe(path: str, operation: Operation, schemas: _Schemas) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": schemas.of(PATH_PARAMETERS.get(name, str))}
        for name in re.findall(r"{(\w+)}", path)
    ]
    if operation.query:
        query = msgspec.json.schema(operation.query)["$defs"][operation.query.__name__]
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        ]
    success: Json = {"description": HTTPStatus(operation.status).phrase}
    if operation.reply is not None:
        success["content"] = schemas.content(operation.reply) | ({"text/event-stream": {}} if operation.streams else {})
    responses = {str(operation.status): success, "default": {"$ref": "#/components/responses/Failure"}}
    described: Json = {"summary": operation.summary, "parameters": parameters, "responses": responses}
    if operation.body is not None:
        described["requestBody"] = {"required": operation.body_required, "content": schemas.content(operation.body)}
    if path in OPEN_PATHS:
        described["security"] = []
    return described


def _array(_: type) -> Json:
    """A NumPy array, the one type here that msgspec does not know, travels as nested lists."""
    return {"type": "array"}
