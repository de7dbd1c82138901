"""Replace the values of secrets with their names, in text and in whatever the gateway records."""

import base64
import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Self, TypeVar
from urllib.parse import quote, quote_plus

import msgspec.inspect
from msgspec import Struct
from msgspec.structs import replace

from rolltap.core.errors import RolltapError
from rolltap.traces.types import Call, Change, Message

T = TypeVar("T")

MIN_LENGTH = 8  # a shorter value would also match ordinary text
IDS_DROPPED = "the reply held a secret, so its token ids are not kept, and it is not trained on"

_LONG_TEXT = 1000  # characters, beyond which a search for each spelling is far quicker than the pattern
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_LOOKUP_KEYS = ("episode_id", "namespace")  # a row that had these changed could not be found again


def read_variable(name: str, setting: str) -> str:
    """Return the value of an environment variable that `setting` names. Raises if it is unset or empty."""
    value = os.environ.get(name, "").strip()
    if not value:
        raise RolltapError(f"{setting}: the environment variable {name} is not set")
    return value


class Mask:
    """Puts `[secret:NAME]` in place of each value. With no values it is false, and returns what it is given."""

    def __init__(self, values: Mapping[str, str] = {}) -> None:
        self._labels: dict[str, str] = {}  # by each spelling of a value
        for name, value in values.items():
            label = f"[secret:{name}]"
            self._labels[label] = label  # so that masking twice changes nothing
            self._labels |= dict.fromkeys(_spellings(value), label)
        longest_first = sorted(self._labels, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    @classmethod
    def from_environment(cls, secrets: Iterable[str], keys: Iterable[str] = ()) -> Self:
        """Read the variables with these names.

        A secret that cannot be masked safely is refused. Such an API key is left out: it is a placeholder, as "EMPTY".
        """
        values = {}
        for name in secrets:
            values[name] = read_variable(name, "secrets")
            if obstacle := _why_unmaskable(values[name]):
                raise RolltapError(f"secrets: the value of {name} {obstacle}. Pass it as an ordinary variable.")
        for name in keys:
            key = os.environ.get(name, "").strip()
            if not _why_unmaskable(key):
                values[name] = key
        return cls(values)

    def __bool__(self) -> bool:
        return bool(self._labels)

    def apply(self, value: T) -> T:
        """Return a copy of a string, bytes, a tuple or a struct, with every secret in it masked."""
        if not self:
            return value
        masked: T = self._masked(value)
        return masked

    def _masked(self, value: Any) -> Any:
        match value:
            case str():
                if len(value) > _LONG_TEXT and not any(spelling in value for spelling in self._labels):
                    return value
                return self._pattern.sub(lambda found: self._labels[found[0]], value)
            case bytes():
                return self._masked(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            case tuple():
                return tuple(map(self._masked, value))
            case Change(base64=True):
                content = base64.b64encode(self._masked(base64.b64decode(value.content))).decode()
                return replace(value, path=self._masked(value.path), content=content)
            case Message() if value.images:
                # An image's place is counted in characters of the content, whose length may change.
                images = [replace(image, at=len(self._masked(value.content[: image.at]))) for image in value.images]
                return self._masked_fields(replace(value, images=tuple(images)))
            case Call() if value.sampled_ids and self._masked(value.reply) != value.reply:
                without_ids = replace(value, sampled_ids=(), logprobs=(), completion_tokens=0, error=IDS_DROPPED)
                return self._masked_fields(without_ids)
            case Struct():
                return self._masked_fields(value)
        return value

    def _masked_fields(self, value: Struct) -> Struct:
        return replace(value, **{name: self._masked(getattr(value, name)) for name in _text_fields(type(value))})


def _why_unmaskable(value: str) -> str | None:
    if len(value) < MIN_LENGTH:
        return f"has fewer than {MIN_LENGTH} characters, so masking it would also change ordinary text"
    if _NUMBER.fullmatch(value):
        return "is a number, so masking it could break the JSON around it"
    return None


def _spellings(value: str) -> set[str]:
    """List the forms that a value takes in JSON, in Python's repr, in a URL, in base64 and in a one-line error."""
    in_json = {json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
    in_json |= {text.replace("/", "\\/") for text in in_json}
    in_nested_json = {json.dumps(text, ensure_ascii=False)[1:-1] for text in in_json}
    data = value.encode(errors="surrogateescape")
    in_url = {quote(data), quote(data, safe=""), quote_plus(data)}
    in_base64 = base64.b64encode(data).decode().rstrip("=")
    return {value, repr(value)[1:-1], " ".join(value.split()), in_base64, *in_json, *in_nested_json, *in_url}


@cache
def _text_fields(kind: type[Struct]) -> tuple[str, ...]:
    """Name the fields that can hold free text. Token ids are thus never walked, and no status or role is changed."""
    described = msgspec.inspect.type_info(kind)
    assert isinstance(described, msgspec.inspect.StructType)
    return tuple(field.name for field in described.fields if _holds_text(field.type) and field.name not in _LOOKUP_KEYS)


def _holds_text(kind: msgspec.inspect.Type) -> bool:
    match kind:
        case msgspec.inspect.UnionType(types=parts) | msgspec.inspect.TupleType(item_types=parts):
            return any(map(_holds_text, parts))
        case msgspec.inspect.VarTupleType(item_type=inner) | msgspec.inspect.Metadata(type=inner):
            return _holds_text(inner)
    return isinstance(kind, msgspec.inspect.StrType | msgspec.inspect.StructType)
