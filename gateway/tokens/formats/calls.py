"""Read and write tool calls in a family's layout."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from rolltap.gateway.json_body import parse_arguments
from rolltap.gateway.tokens.formats.family import PLACEHOLDER, Layout
from rolltap.gateway.tokens.formats.schemas import Declared
from rolltap.gateway.tokens.formats.values import Cursor, Malformed, typed, unique
from rolltap.traces.types import Tool, ToolCall

_PATTERNS = {
    "name": r"[\w.:/-]+",
    "id": r"[A-Za-z0-9]+",
    "index": r"[0-9]+",
    "any": r"[^\n]{0,80}?",
    "key": r'[^\n<>"/][^\n<>"]{0,200}?',
    "type": r"[a-z]+",
    "is_text": r"true|false",
}
_MORE_JSON = re.compile(r'\}|,?\s*"')  # after an object that was closed too soon
_BESIDE_A_TAG = re.compile(r"(?<=>)|(?<=\])(?=<[|/])")  # after a tag, or between a list and its closing tag


class ReadCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    own_id: str | None  # that the model gave it
    end: int  # in the text


class Section(NamedTuple):
    """Calls that were written together."""

    calls: list[ReadCall]
    end: int
    closed: bool


@cache
def pattern_of(markup: str) -> re.Pattern[str]:
    """Match markup with its placeholders. White space may come, or be missing, between any two of its parts."""
    parts: list[str] = []
    seen = set()
    for at, piece in enumerate(PLACEHOLDER.split(markup)):
        if at % 2 == 0:
            parts += map(re.escape, _BESIDE_A_TAG.sub(" ", piece).split())
        elif piece in seen and piece != "any":
            parts.append(f"(?P={piece})")
        else:
            parts.append(f"(?:{_PATTERNS[piece]})" if piece == "any" else f"(?P<{piece}>{_PATTERNS[piece]})")
            seen.add(piece)
    return re.compile(r"\s*+".join(parts))


def around_arguments(layout: Layout) -> list[str]:
    """Return the markup of a call in front of its arguments or its object, and that behind them."""
    return re.split(r"\{arguments\}|\{object\}", layout.call)


def read_section(text: str, layouts: Sequence[Layout], tools: Sequence[Tool]) -> Section | None:
    """Read the calls that open the text, in the layout that gets furthest. A call is read whole, or not at all."""
    sections = [section for layout in layouts if (section := _section(text, layout, tools))]
    return max(sections, key=lambda section: section.end, default=None)


def _section(text: str, layout: Layout, tools: Sequence[Tool]) -> Section | None:
    cursor = Cursor(text, quote=layout.quote if layout.arguments == "bare_keys" else None)
    if not cursor.take(pattern_of(layout.open)):
        return None
    calls: list[ReadCall] = []
    end = cursor.at
    try:
        while not calls or cursor.take(pattern_of(layout.separator)):
            calls.append(_call(cursor, layout, tools))
            end = cursor.at
    except (ValueError, RecursionError):
        pass
    cursor.at = end
    if layout.close and cursor.take(pattern_of(layout.close)):
        return Section(calls, cursor.at, closed=True) if calls or not layout.unmarked else None
    return Section(calls, end, closed=not layout.close) if calls else None


def _call(cursor: Cursor, layout: Layout, tools: Sequence[Tool]) -> ReadCall:
    head, tail = around_arguments(layout)
    found = cursor.expect(pattern_of(head)).groupdict()
    if layout.namespaces and "name" in found:
        found["name"] = _offered_name(found["name"], tools)
    if "{object}" in layout.call:
        found |= _named_object(cursor.json(), layout, tools)
        arguments = found["arguments"]
    else:
        arguments = _arguments(cursor, layout, tail, Declared.of_tool(found["name"], tools))
    if tail.strip():
        found = cursor.expect(pattern_of(tail)).groupdict() | found
    elif cursor.sees(_MORE_JSON):
        cursor.fail()
    if isinstance(arguments, str):  # JSON inside a JSON string, as in OpenAI's API
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        cursor.fail()
    # An escape can spell half a surrogate pair, and a number can be infinite. No client could read either.
    json.dumps([found["name"], arguments], ensure_ascii=False, allow_nan=False).encode()
    return ReadCall(found["name"], arguments, own_id=found.get("id"), end=cursor.at)


def _offered_name(name: str, tools: Sequence[Tool]) -> str:
    """Drop a name's suffix, if its namespace is itself a tool and holds no other."""
    namespace = name.partition(".")[0]
    inside = [tool.name for tool in tools if tool.name.partition(".")[0] == namespace]
    return namespace if inside == [namespace] else name


def _named_object(call: Any, layout: Layout, tools: Sequence[Tool]) -> dict[str, Any]:
    if not (isinstance(call, dict) and call.get("name") and isinstance(call["name"], str)):
        raise Malformed("not an object with a name")
    others = call.keys() - {"name", "id", "type", "arguments", "parameters", layout.arguments_key}
    if others and others & Declared.of_tool(call["name"], tools).keys:
        raise Malformed("an argument stands beside the others")
    keys = [key for key in (layout.arguments_key, "arguments", "parameters") if key in call]
    own_id = call.get("id")
    is_id = isinstance(own_id, str) and re.fullmatch(_PATTERNS["id"], own_id)
    return {"name": call["name"], "arguments": call[keys[0]] if keys else None, "id": own_id if is_id else None}


def _arguments(cursor: Cursor, layout: Layout, tail: str, declared: Declared) -> Any:
    match layout.arguments:
        case "json":
            return cursor.json()
        case "bare_keys":
            return cursor.literal()
        case "python":  # some chat templates put every value in quotes
            pairs = cursor.pairs(assign="=", until=tail.strip()).items()
            return {key: _unless_text(value, declared.member(key)) for key, value in pairs}
        case "tags":
            return unique(list(_tags(cursor, layout, pattern_of(tail), declared)))
        case "elements":
            return unique(list(_elements(cursor, layout, declared)))


def _unless_text(value: Any, declared: Declared | None) -> Any:
    cannot_be_text = declared and declared.types and "string" not in declared.types
    return typed(value, declared) if isinstance(value, str) and cannot_be_text else value


def _tags(cursor: Cursor, layout: Layout, tail: re.Pattern[str], declared: Declared) -> Iterator[tuple[str, Any]]:
    """Read arguments that each stand in markup, with text written bare."""
    before, after = layout.argument.split("{value}")
    opener = pattern_of(before)
    closer = pattern_of(after)
    while opened := cursor.take(opener):
        text = _until_closed(cursor, opener, closer, tail)
        if _holds_an_argument(text, before, closer, declared):
            cursor.fail()
        text = text.removeprefix(before[len(before.rstrip()) :]).removesuffix(after[: -len(after.lstrip())])
        said = opened.groupdict()
        if said.get("is_text") == "true" or said.get("type") == "string":
            yield said["key"], text
        elif "is_text" in said or "type" in said:
            yield said["key"], json.loads(text, strict=False)
        else:
            yield said["key"], typed(text, declared.member(said["key"]))


def _holds_an_argument(value: str, opener: str, closer: re.Pattern[str], declared: Declared) -> bool:
    """Whether a value has swallowed a later argument, whose markup was broken or out of place."""
    if any(inner["key"] in declared.keys for inner in pattern_of(opener).finditer(value)):
        return True
    closed = closer.search(value)
    if not closed:
        return False
    # If a tag of the opener, such as <parameter, comes only after a closer, then that closer was meant as one.
    tags = re.findall(r"<[^\s={>]+", opener)
    return any(value.find(tag) >= closed.end() for tag in tags)


def _until_closed(cursor: Cursor, opener: re.Pattern[str], closer: re.Pattern[str], tail: re.Pattern[str]) -> str:
    """Read a bare value. It ends at a closer that the next argument's opener, or the call's tail, follows.

    Each opener inside it needs a closer of its own. So if one is missing, two arguments never become one.
    """
    start = cursor.at
    depth = 0
    for mark in re.compile(f"(?P<closer>{closer.pattern})|{opener.pattern}").finditer(cursor.text, start):
        cursor.at = mark.end()
        if not mark["closer"]:
            depth += 1
        elif depth:
            depth -= 1
        elif cursor.sees(opener) or cursor.sees(tail):
            return cursor.text[start : mark.start()]
    cursor.fail()


def _elements(cursor: Cursor, layout: Layout, declared: Declared | None) -> Iterator[tuple[str, Any]]:
    """Read arguments as nested elements. An object's members are elements too, and a list's are named item."""
    before, after = layout.argument.split("{value}")
    opener = pattern_of(before)
    while opened := cursor.take(opener):
        key = opened["key"]
        own = declared.member(key) if declared else None
        closer = after.replace("{key}", key)
        if cursor.sees(opener):
            members = list(_elements(cursor, layout, own))
            cursor.expect(re.compile(re.escape(closer)))
            is_list = all(name == "item" for name, _ in members) and not (own and own.types == {"object"})
            yield key, [value for _, value in members] if is_list else unique(members)
            continue
        end = cursor.text.index(closer, cursor.at)
        text = cursor.text[cursor.at : end]
        if opener.search(text):
            cursor.fail()
        cursor.at = end + len(closer)
        if text or not own or not own.types or "string" in own.types:
            yield key, typed(text, own)
        else:
            yield key, [] if "array" in own.types else {} if "object" in own.types else None


def write_calls(calls: Sequence[ToolCall], layout: Layout) -> str:
    """Write calls for a chat template that does not. The layout's arguments are JSON or Python."""
    return layout.open + layout.separator.join(_written(call, layout) for call in calls) + layout.close


def _written(call: ToolCall, layout: Layout) -> str:
    arguments = call.arguments
    values = parse_arguments(arguments)
    if layout.arguments == "python" and isinstance(values, dict):
        arguments = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
    whole = f'{{"name": {json.dumps(call.name)}, "{layout.arguments_key}": {arguments}}}'
    filled = {"name": call.name, "arguments": arguments, "object": whole}
    return PLACEHOLDER.sub(lambda placeholder: filled.get(placeholder[1], ""), layout.call)
