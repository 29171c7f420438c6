"""The OpenAPI description of the routes."""

import inspect
from collections.abc import Sequence
from typing import Any

import msgspec

from bidwire.web.routing import Download, Endpoint, Failure
from bidwire_shared.version import VERSION

_REFERENCE = "#/components/schemas/{name}"


def describe(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    types = [Failure, *(each.given for each in endpoints)]
    types += [each.answer for each in endpoints if each.answer is not Download]
    found, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, found, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for each in endpoints:
        summary, _, details = (inspect.getdoc(each.handler) or "").partition("\n\n")
        content = {"application/octet-stream": {}} if each.answer is Download else _json(schemas[each.answer])
        operation: dict[str, Any] = {
            "operationId": each.handler.__name__,
            "summary": summary,
            "description": details,
            "parameters": [_parameter(name, "path", True, {"type": "string"}) for name in each.in_path],
            "responses": {
                "200": {"description": "The answer.", "content": content},
                "default": {"description": "What was wrong.", "content": _json(schemas[Failure])},
            },
        }
        if each.method == "GET":
            query = components.pop(each.given.__name__)
            operation["parameters"] += [
                _parameter(name, "query", name in query["required"], schema)
                for name, schema in query["properties"].items()
            ]
        else:
            operation["requestBody"] = {"content": _json(schemas[each.given])}
        paths.setdefault(each.path.replace(":path}", "}"), {})[each.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Bidwire", "version": VERSION},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _parameter(name: str, place: str, required: bool, schema: dict[str, Any]) -> dict[str, Any]:
    return {"name": name, "in": place, "required": required, "schema": schema}
