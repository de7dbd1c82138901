"""Read the JSON that clients send."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from rolltap.gateway.types import RequestError

T = TypeVar("T")

MAX_DEPTH = 100

_NESTING = (dict, list)


def read_json(body: bytes) -> Any:
    try:
        try:
            data = msgspec.json.decode(body)
        except msgspec.DecodeError:
            # JavaScript agents that cut a string short can send half a surrogate pair. It becomes U+FFFD.
            text = json.dumps(json.loads(body), ensure_ascii=False)
            data = msgspec.json.decode(re.sub("[\ud800-\udfff]", "\ufffd", text))
    except (ValueError, RecursionError) as error:
        raise RequestError("invalid", f"the body is not valid JSON: {error}") from error
    level = [data] if isinstance(data, _NESTING) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return data
        children = (outer.values() if type(outer) is dict else outer for outer in level)
        level = [child for child in chain.from_iterable(children) if type(child) in _NESTING]
    raise RequestError("invalid", f"the body is nested more than {MAX_DEPTH} deep")


def parse_arguments(arguments: str) -> Any:
    """Parse a tool call's arguments, or return them as they are if they are not JSON."""
    try:
        return read_json(arguments.encode() or b"{}")
    except RequestError:
        return arguments


def typed(data: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        place = re.search(r"at `\$\.?(.*)`$", str(error)) or re.search(r"field `(.*)`$", str(error))
        raise RequestError("invalid", str(error).replace("`$.", "`"), place[1] if place else None) from error


def unread(raw: Any, value: Any, path: str = "") -> Iterator[str]:
    """Name the fields of the raw body that have a value and no place in the typed one."""
    if isinstance(value, (list, tuple)):
        for raw_item, item in zip(raw, value, strict=True):
            yield from unread(raw_item, item, path)
    elif isinstance(value, Struct):
        names = value.__struct_encode_fields__
        for key, item in raw.items():
            if key in names:
                if isinstance(item, (dict, list)):
                    attribute = value.__struct_fields__[names.index(key)]
                    yield from unread(item, getattr(value, attribute), f"{path}{key}.")
            elif item not in (None, [], {}) and key != value.__struct_config__.tag_field:
                yield path + key


def as_json(value: Any) -> str | None:
    """Serialise a value. Text is taken to be JSON already."""
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
