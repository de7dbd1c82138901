"""Read the JSON that clients send."""

import json
import re
from typing import Any, TypeVar

import msgspec

from rolltap.gateway.types import Refusal

T = TypeVar("T")

MAX_DEPTH = 100


def read_json(body: bytes) -> Any:
    try:
        try:
            data = msgspec.json.decode(body)
        except msgspec.DecodeError:
            # JavaScript agents that cut a string short can send half a surrogate pair. It becomes U+FFFD.
            text = json.dumps(json.loads(body), ensure_ascii=False)
            data = msgspec.json.decode(re.sub("[\ud800-\udfff]", "\ufffd", text))
    except (ValueError, RecursionError) as error:
        raise Refusal("invalid", f"the body is not valid JSON: {error}") from error
    level = [data]
    for _ in range(MAX_DEPTH):
        level = [x for v in level if isinstance(v, dict | list) for x in (v.values() if isinstance(v, dict) else v)]
        if not level:
            return data
    raise Refusal("invalid", f"the body is nested more than {MAX_DEPTH} deep")


def typed(data: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        place = re.search(r"at `\$\.?(.*)`$", str(error)) or re.search(r"field `(.*)`$", str(error))
        raise Refusal("invalid", str(error).replace("`$.", "`"), place[1] if place else None) from error
