"""Describe a row by its content, in a way that is the same in every process."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Set
from typing import Any

from pydantic import BaseModel

from rolltap.harness.tasks.readers.names import plain

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def row_text(row: Mapping[str, Any]) -> str:
    """Write a row as JSON with sorted keys. Its `split` and its nulls are left out, as a table adds those."""
    content = {key: value for key, value in row.items() if plain(key) != "split" and value is not None}
    text = json.dumps(_as_json(content), sort_keys=True, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair cannot be stored


def row_digest(row: Mapping[str, Any]) -> str:
    return hashlib.sha256(row_text(row).encode()).hexdigest()[:16]


def without_numpy(value: Any) -> Any:
    """Turn a NumPy number or array, or a tensor, into Python's own. Any other value stays."""
    is_array = hasattr(value, "tolist") and not isinstance(value, type)
    return value.tolist() if is_array else value


def _as_json(value: Any) -> Any:
    value = without_numpy(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, Set):
        return sorted((_as_json(item) for item in value), key=repr)
    if isinstance(value, bytes | bytearray):
        return f"sha256:{hashlib.sha256(value).hexdigest()}"
    if isinstance(value, BaseModel):
        return _as_json(dict(value))
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            return {field.name: _as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if hasattr(value, "tobytes"):  # an image
            return _as_json(value.tobytes())
    if str(value) == object.__repr__(value):  # which tells only its class and its address
        return {type(value).__name__: _as_json(getattr(value, "__dict__", {}))}
    return _ADDRESS.sub("", str(value))
