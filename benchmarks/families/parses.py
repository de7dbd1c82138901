"""What the comparisons share: a parsed reply, our parse of a text, and the table of agreements and differences."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rolltap.gateway.tokens.parser import Markup, Opening, ReplyParser
from rolltap.gateway.types import reply_of
from rolltap.traces.types import Tool

AGREES = "agrees"
UNEXPLAINED = "UNEXPLAINED"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON with sorted keys, so that 1 differs from 1.0 and true. Other text is kept as it is

    @classmethod
    def of(cls, name: str, arguments: Any) -> "Call":
        try:
            value = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return cls(name, arguments)
        return cls(name, json.dumps(value, sort_keys=True, ensure_ascii=False))

    @property
    def values(self) -> dict[str, Any] | None:
        """The arguments, or None if they are no JSON object."""
        try:
            value = json.loads(self.arguments)
        except ValueError:
            return None
        return value if isinstance(value, dict) else None


@dataclass(frozen=True)
class Parse:
    reasoning: str
    content: str
    calls: tuple[Call, ...]
    malformed: bool = False

    def agrees_with(self, other: "Parse") -> bool:
        """Compare all but the mark, and the white space at the ends of reasoning and content."""
        texts = (self.reasoning.strip(), self.content.strip())
        return self.calls == other.calls and texts == (other.reasoning.strip(), other.content.strip())


def our_parse(markup: Markup, tools: Sequence[Tool], opening: Opening, text: str) -> Parse:
    """Parse the text whole and in single characters. Raises if the two differ."""
    whole = _parse(ReplyParser(markup, tools, opening), [], text)
    in_characters = _parse(ReplyParser(markup, tools, opening), text, "")
    if whole != in_characters:
        raise AssertionError(f"{text!r} parses as {whole} whole, and as {in_characters} in single characters")
    return whole


def _parse(parser: ReplyParser, pieces: Iterable[str], last: str) -> Parse:
    parts = [part for piece in pieces for part in parser.feed(piece)]
    message = reply_of([*parts, *parser.finish(last)])
    calls = tuple(Call.of(call.name, call.arguments) for call in message.tool_calls)
    return Parse(message.reasoning, message.content, calls, parser.malformed)


class Table:
    """Counts of samples, by row and by the kind of their difference."""

    def __init__(self, shown: str | None) -> None:
        self.rows: dict[str, Counter[str]] = defaultdict(Counter)
        self._shown = shown

    def add(self, row: str, kind: str, source: str, text: str, ours: Parse, theirs: Parse) -> None:
        self.rows[row][kind] += 1
        if kind == UNEXPLAINED or (self._shown and self._shown in kind):
            print(f"{row}: {kind}: {source}\n  text   {text!r}\n  ours   {ours}\n  theirs {theirs}")

    def finish(self) -> int:
        """Print the table, and return the exit status."""
        total = sum(self.rows.values(), Counter[str]())
        for row, kinds in [*self.rows.items(), ("all", total)]:
            print(f"{row}: {kinds.total()} samples, {kinds[AGREES]} agree")
            for kind, count in kinds.most_common():
                if kind != AGREES:
                    print(f"  {count:5} {kind}")
        return int(total[UNEXPLAINED] > 0 or not total)
