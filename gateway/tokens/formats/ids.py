"""Tool calls' ids. A client gets a unique one, which carries the id that the model gave, for the chat template."""

import hashlib
import re
import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from rolltap.gateway.tokens.formats.family import Family
from rolltap.traces.types import Message

_CARRIED = re.compile(r"call_[0-9a-f]{20}_([A-Za-z0-9]+)")


def issued_id(own_id: str | None) -> str:
    return f"call_{secrets.token_hex(10)}_{own_id}" if own_id else f"call_{secrets.token_hex(12)}"


def with_family_ids(messages: Sequence[Message], family: Family) -> list[Message]:
    """Give calls and their results the ids that the family's models know."""
    if not family.call_id:
        return list(messages)
    renamed: dict[str | None, str] = {}
    count = 0
    changed = []
    for message in messages:
        calls = []
        for call in message.tool_calls:
            own_id = _own_id(call.id, count, family.id_length)
            renamed[call.id] = family.call_id.replace("{id}", own_id).replace("{name}", call.name)
            calls.append(replace(call, id=renamed[call.id]))
            count += 1
        result_id = renamed.get(message.tool_call_id, message.tool_call_id)
        changed.append(replace(message, tool_calls=tuple(calls), tool_call_id=result_id))
    return changed


def _own_id(call_id: str, count: int, length: int | None) -> str:
    carried = _CARRIED.fullmatch(call_id)
    if length is None:
        return carried[1] if carried else str(count)
    own_id = carried[1] if carried else call_id
    return (
        own_id if len(own_id) == length and own_id.isalnum() else hashlib.sha256(own_id.encode()).hexdigest()[:length]
    )
