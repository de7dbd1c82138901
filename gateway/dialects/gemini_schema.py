"""Gemini's two spellings of each field, and its own kind of schema."""

from contextlib import suppress
from typing import Any

from rolltap.gateway.types import RequestError

# Inside these, the keys are the client's own.
_OPAQUE = frozenset(
    {"args", "response", "parameters", "parametersJsonSchema", "responseSchema", "responseJsonSchema", "labels"}
)
# Google takes one item in place of a list, and its own examples rely on that.
_LISTS = frozenset({"contents", "parts", "tools", "functionDeclarations", "stopSequences", "allowedFunctionNames"})
_COUNTS = frozenset({"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"})


def _camel(key: str) -> str:
    if "_" not in key:
        return key
    first, *rest = key.split("_")
    return first + "".join(word.capitalize() for word in rest)


def canonical(value: Any) -> Any:
    """Rewrite a body with every field in camelCase, and every list written as one."""
    if isinstance(value, list):
        return [canonical(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {}
    for key, item in value.items():
        if item is None:
            continue
        name = _camel(key)
        if name in fields:
            raise RequestError("invalid", f"`{name}` is given twice, in two spellings", name)
        if name in _LISTS and not isinstance(item, list):
            item = [item]
        fields[name] = item if name in _OPAQUE or isinstance(item, str) else canonical(item)
    return fields


def json_schema(schema: Any) -> Any:
    """Convert Gemini's subset of OpenAPI to JSON Schema, which is what chat templates and engines read."""
    if not isinstance(schema, dict):
        return schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        name = _camel(key)
        if name in ("ref", "defs"):
            name = f"${name}"
        if name == "type" and isinstance(value, str):
            if value != "TYPE_UNSPECIFIED":
                result[name] = value.lower()
        elif name in ("properties", "$defs") and isinstance(value, dict):
            result[name] = {field: json_schema(inner) for field, inner in value.items()}
        elif name == "anyOf" and isinstance(value, list):
            result[name] = [json_schema(inner) for inner in value]
        elif name in ("items", "additionalProperties"):
            result[name] = json_schema(value)
        elif name == "$ref" and isinstance(value, str):
            result[name] = value.replace("#/defs/", "#/$defs/")
        else:
            result[name] = _integer(value) if name in _COUNTS else value
    return _without_extensions(result)


def _without_extensions(schema: dict[str, Any]) -> dict[str, Any]:
    order = schema.pop("propertyOrdering", None)
    properties = schema.get("properties")
    if isinstance(order, list) and isinstance(properties, dict):
        first = {name: properties[name] for name in order if isinstance(name, str) and name in properties}
        schema["properties"] = first | properties
    if schema.get("type") == "integer" and isinstance(schema.get("enum"), list):
        schema["enum"] = [_integer(option) for option in schema["enum"]]
    if schema.pop("nullable", None):
        if isinstance(schema.get("type"), str) and schema["type"] != "null":
            schema["type"] = [schema["type"], "null"]
        for name, null in (("enum", None), ("anyOf", {"type": "null"})):
            if isinstance(schema.get(name), list):
                schema[name] = [*schema[name], null]
    return schema


def _integer(value: Any) -> Any:
    """Read an integer that came as text, as protocol buffers write 64-bit integers and an enum's options."""
    with suppress(ValueError):
        return int(value) if isinstance(value, str) else value
    return value
