"""Prepare a request's JSON Schemas for a grammar. Pure functions."""

import json
import re
from typing import Any

from rolltap.gateway.types import RequestError
from rolltap.traces.types import Tool

Schema = dict[str, Any]

# Those that llguidance checks. JSON Schema lets any other format be a mere note.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BEYOND_A_GRAMMAR = re.compile(r"\(\?<?[=!]|\\[bB1-9]")  # look-around, word boundaries and back-references
_DATA = ("const", "enum", "default", "examples")  # keywords whose values are no schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_MAX_REFERENCES = 32  # in a row


def response_schema(text: str) -> Schema:
    schema: Schema = _cleaned(json.loads(text), keep_patterns=True)
    return schema


def arguments_schema(tool: Tool) -> Schema:
    """Return the schema of a tool's arguments: an object with only those that it lists, unless it says otherwise."""
    schema = _cleaned(json.loads(tool.parameters or "{}"), keep_patterns=False)
    if "$ref" in schema:
        schema = resolved(schema, schema)
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        raise RequestError("invalid", f"tool {tool.name}: properties must be an object, and required a list", "tools")
    takes_nothing = schema.keys() <= {"type", "title", "description"}
    lists_all = "properties" in schema and all(isinstance(name, str) and name in properties for name in required)
    closed = {"additionalProperties": False} if takes_nothing or lists_all else {}
    return closed | dict(schema) | {"type": "object"}


def resolved(schema: Any, root: Schema) -> Schema:
    """Merge into a schema what its `$ref` and `allOf` say."""
    merged: Schema = {}
    pending = [schema]
    for _ in range(_MAX_REFERENCES):
        if not pending:
            return merged
        part = pending.pop(0)
        if not isinstance(part, dict):
            continue
        if "$ref" in part:
            pending.append(_referred(part["$ref"], root))
        pending += part.get("allOf", [])
        for key, value in part.items():
            if key == "properties":
                merged[key] = merged.get(key, {}) | value
            elif key == "required":
                merged[key] = [*merged.get(key, []), *value]
            elif key not in ("$ref", "allOf"):
                merged.setdefault(key, value)
    raise RequestError("invalid", "a tool's schema refers to itself without end", "tools")


def listed_values(schema: Schema, root: Schema) -> list[Any]:
    """Return every value that the schema allows, or nothing if it does not list them."""
    values: list[Any] = []
    for option in _options(schema, root):
        if "const" in option:
            values.append(option["const"])
        elif "enum" in option:
            values += option["enum"]
        elif option.get("type") != "null":
            return []
    return values


def may_be_text(schema: Schema, root: Schema) -> bool:
    declares_text = any("string" in option.get("type", ()) for option in _options(schema, root))
    return declares_text or any(isinstance(value, str) for value in listed_values(schema, root))


def _options(schema: Schema, root: Schema) -> list[Schema]:
    return [resolved(option, root) for option in schema.get("anyOf") or schema.get("oneOf") or [schema]]


def _referred(reference: Any, root: Schema) -> Any:
    target: Any = root
    for key in str(reference).split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        if not (isinstance(target, dict) and key in target):
            raise RequestError("invalid", f"a tool's schema has nothing at {reference}", "tools")
        target = target[key]
    return target


def _cleaned(schema: Any, keep_patterns: bool) -> Any:
    """Leave out keywords that are null, unknown formats, and if asked the patterns that no grammar can hold."""
    if isinstance(schema, list):
        return [_cleaned(item, keep_patterns) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        is_note = key == "format" and value not in _FORMATS
        is_too_hard = key == "pattern" and not keep_patterns and _BEYOND_A_GRAMMAR.search(str(value))
        if key in _DATA:
            kept[key] = value
        elif key in _BY_NAME and isinstance(value, dict):
            kept[key] = {name: _cleaned(own, keep_patterns) for name, own in value.items()}
        elif not (value is None or is_note or is_too_hard):
            kept[key] = _cleaned(value, keep_patterns)
    return kept
