"""Read a request's JSON Schemas, to type bare values and to write grammars."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from rolltap.gateway.types import RequestError
from rolltap.traces.types import Tool

Schema = dict[str, Any]

# Those that llguidance checks. JSON Schema lets any other format be a mere note.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BEYOND_A_GRAMMAR = re.compile(r"\(\?<?[=!]|\\[bB1-9]")  # look-around, word boundaries and back-references
_DATA = ("const", "enum", "default", "examples")  # keywords whose values are no schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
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
            elif key == "required" and not isinstance(value, bool):  # as it was in JSON Schema's third draft
                merged[key] = [*merged.get(key, []), *value]
            elif key not in ("$ref", "allOf"):
                merged.setdefault(key, value)
    raise RequestError("invalid", "a tool's schema refers to itself without end", "tools")


class Declared:
    """What a tool's schema says of one value. Where the schema is broken, it says nothing."""

    def __init__(self, schema: Any, root: Schema) -> None:
        self.schema: Schema = schema if isinstance(schema, dict) else {}
        self.root = root
        self.options: list[Schema] = []  # of which the value fits one
        self.values: list[Any] = []  # that the schema lists
        self.types: set[str] = set()  # JSON's. Empty: any
        self.is_readable = False
        with suppress(RequestError, TypeError, AttributeError, RecursionError):
            self.options = list(_options(schema, root))
            self.values = [value for option in self.options for value in listed_values(option)]
            self.types = {kind for option in self.options for kind in types_of(option)}
            self.is_readable = True

    @property
    def keys(self) -> set[str]:
        """The names of an object's properties."""
        listed = (option.get("properties") for option in self.options)
        return {key for properties in listed if isinstance(properties, dict) for key in properties}

    @classmethod
    def of_tool(cls, name: str, tools: Sequence[Tool]) -> "Declared":
        root: Schema = next((json.loads(tool.parameters or "{}") for tool in tools if tool.name == name), {})
        return cls(root, root)

    def member(self, key: str) -> "Declared | None":
        """Look up an object's property, or a list's items."""
        found = []
        for option in self.options:
            properties = option.get("properties")
            if isinstance(properties, dict) and key in properties:
                found.append(properties[key])
            else:
                found += [
                    own for name in ("items", "additionalProperties") if isinstance(own := option.get(name), dict)
                ]
        member = Declared({"anyOf": found}, self.root)
        return member if found and member.is_readable else None


def standalone(declared: Declared) -> Schema:
    """Return a value's schema, with all of the tool's that it refers to."""

    def moved(schema: Any) -> Any:
        if isinstance(schema, list):
            return [moved(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        reference = schema.get("$ref")
        changed = {"$ref": reference.replace("#", "#/$defs/tool", 1)} if isinstance(reference, str) else {}
        return {key: own if key in ("const", "enum") else moved(own) for key, own in schema.items()} | changed

    schema: Schema = moved(declared.schema)
    return schema if schema == declared.schema else schema | {"$defs": {"tool": moved(declared.root)}}


def json_type(value: Any) -> str:
    return _TYPES[type(value)]


def listed_values(option: Schema) -> list[Any]:
    return [option["const"]] if "const" in option else list(option.get("enum") or ())


def types_of(option: Schema) -> list[str]:
    if values := listed_values(option):
        return [json_type(value) for value in values]
    declared = option.get("type") or []
    types = [declared] if isinstance(declared, str) else list(declared)
    types = [kind.lower() for kind in types]
    return [*types, "null"] if option.get("nullable") else types


def _options(schema: Any, root: Schema) -> Iterator[Schema]:
    merged = resolved(schema, root)
    choices = merged.get("anyOf") or merged.get("oneOf")
    if not choices:
        yield merged
    shared = {key: value for key, value in merged.items() if key not in ("anyOf", "oneOf")}
    for choice in choices or ():
        yield from _options({"allOf": [choice, shared]}, root)


def _referred(reference: Any, root: Schema) -> Any:
    target: Any = root
    for key in str(reference).split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(at): item for at, item in enumerate(target)}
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
