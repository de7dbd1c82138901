"""What a search looks at, what counts as a match, and where in an episode the first one is. Pure functions."""

import json
import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import asdict

from rolltap.traces.conversation import parsed, strings
from rolltap.traces.types import Row, ToolCall, Trace

SEARCHED = {  # and each table's `episode_id`
    "calls": ("messages", "added", "reply", "error", "call_id"),
    "scores": ("evidence", "checks"),
    "findings": ("path", "evidence"),
    "attempts": ("answer", "changes"),
    "confessions": ("text",),
    "episodes": ("task_id", "group_id", "detail", "cue", "metadata"),
}
LABELS = ("role", "kind", "outcome", "id", "tool_call_id", "url")  # fields that are no one's text
CONTEXT = 60  # characters on each side of a match


class Match(Struct, frozen=True):
    """A match, the text around it, and its place."""

    table: str
    field: str
    call_id: str | None  # None outside the calls
    before: str
    text: str
    after: str


def search_pattern(text: str) -> str:
    """Build a regular expression, for Python and for RE2, that matches the text as it is or inside a JSON string.

    Tool calls are stored as JSON, and so are many tools' results.
    """
    plain = "".join(map(_literal, text))
    in_json = "".join(map(_in_json, text))
    if in_json == plain:
        return plain
    return f"{plain}|{in_json}"


def _literal(character: str) -> str:
    if character.isascii() and not character.isalnum():
        return f"\\x{ord(character):02x}"
    return character


def _in_json(character: str) -> str:
    """Match each way in which JSON encoders write a character."""
    spellings = {json.dumps(character, ensure_ascii=False)[1:-1]}
    for variant in (character, character.lower(), character.upper()):
        if len(variant) == 1 and not character.isascii():
            spellings.add(json.dumps(variant)[1:-1])
    if character in "<>&'":
        spellings.add(f"\\u{ord(character):04x}")
    if character == "/":
        spellings.add("\\/")
    options = sorted("".join(map(_literal, spelling)) for spelling in spellings)
    if len(options) == 1:
        return options[0]
    return f"(?:{'|'.join(options)})"


def first_match(trace: Trace, text: str) -> Match | None:
    """Find the text in an episode, in its calls first. None if only its id holds it, or a row since replaced."""
    pattern = re.compile(search_pattern(text), re.IGNORECASE)
    rows: list[Row | None] = [*trace.calls, *trace.scores, *trace.findings, trace.attempt, *trace.confessions]
    for row in filter(None, [*rows, trace.episode]):
        table = str(row.__struct_config__.tag)
        for field in SEARCHED[table]:
            for string in _strings_in(getattr(row, field)):
                found = pattern.search(string)
                if not found:
                    continue
                start, end = found.span()
                return Match(
                    table=table,
                    field=field,
                    call_id=getattr(row, "call_id", None) if table == "calls" else None,
                    before=string[max(0, start - CONTEXT) : start],
                    text=found[0],
                    after=string[end : end + CONTEXT],
                )
    return None


def _strings_in(value: object) -> Iterator[str]:
    """Yield a field's strings, at any depth. A tool call's arguments come decoded first, as people read them."""
    if isinstance(value, ToolCall):
        yield from strings(parsed(value.arguments))
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings_in(item)
    elif isinstance(value, Struct):
        for name, item in asdict(value).items():
            if name not in LABELS:
                yield from _strings_in(item)
