"""Split a reply's text into reasoning, content and tool calls as it arrives.

The result does not depend on how the text was cut into pieces, so a stream adds up to the whole reply.
"""

import json
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Literal

from rolltap.gateway.tokens.tool_formats import ToolSyntax
from rolltap.gateway.types import Part, Reasoning, Text
from rolltap.traces.types import Tool, ToolCall

_OPEN = "<think>"
_CLOSE = "</think>"


def undecided(text: str, markers: Iterable[str]) -> int:
    """Find where the tail of `text` begins that may yet grow into one of the markers."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if at >= 0:
            start = min(start, at)
    return start


class ReplyParser:
    """White space beside reasoning and tool calls belongs to their markup. All other text is kept as it is."""

    def __init__(self, syntax: ToolSyntax, tools: Sequence[Tool], reasons: bool, in_reasoning: bool = False) -> None:
        self._syntax = syntax
        self._tools = tools
        self._openers = syntax.openers if tools else ()
        self._state: Literal["start", "reasoning", "text", "call"] = "start" if reasons else "text"
        if in_reasoning:
            self._state = "reasoning"
        self._buffer = ""
        self._unread: list[str] = []  # pieces that follow the buffer, and that cannot have settled anything
        self._tail = ""  # the last characters fed, in which a closer may have begun
        self._after_markup = in_reasoning
        self.malformed = False

    def feed(self, text: str, last: bool = False) -> list[Part]:
        closer = self._syntax.closer or ""
        recent = self._tail + text
        self._tail = recent[max(0, len(recent) - len(closer) + 1) :]
        if self._state == "call":
            may_settle = bool(closer) and closer in recent
        else:
            may_settle = not (text.isspace() and (self._unread or self._buffer))
        self._unread.append(text)
        if not (may_settle or last):  # reading all that is held back for each token would take quadratic time
            return []
        self._buffer += "".join(self._unread)
        self._unread.clear()
        parts: list[Part] = []
        steps = {"start": self._start, "reasoning": self._reasoning, "text": self._text, "call": self._call}
        while steps[self._state](parts, last):  # each step says whether it moved to another state
            pass
        return parts

    def _take(self, length: int) -> str:
        taken = self._buffer[:length]
        self._buffer = self._buffer[length:]
        return taken

    def _skip_space_after_markup(self) -> None:
        if self._after_markup:
            self._buffer = self._buffer.lstrip()
            self._after_markup = not self._buffer

    def _start(self, parts: list[Part], last: bool) -> bool:
        text = self._buffer.lstrip()
        if text.startswith(_OPEN):
            self._buffer = text[len(_OPEN) :]
            self._state = "reasoning"
            self._after_markup = True
        elif last or not _OPEN.startswith(text):
            self._state = "text"
        return self._state != "start"

    def _reasoning(self, parts: list[Part], last: bool) -> bool:
        self._skip_space_after_markup()
        end = self._buffer.find(_CLOSE)
        if end >= 0:
            sure = end
        elif last:
            sure = len(self._buffer)
        else:
            sure = undecided(self._buffer, [_CLOSE])
        if text := self._take(len(self._buffer[:sure].rstrip())):
            parts.append(Reasoning(text))
        if end >= 0:
            self._buffer = self._buffer.partition(_CLOSE)[2]
            self._state = "text"
            self._after_markup = True
        return end >= 0

    def _text(self, parts: list[Part], last: bool) -> bool:
        self._skip_space_after_markup()
        if self._openers and self._syntax.closer is None:  # a call can only open the reply
            text = self._buffer.lstrip()
            if text.startswith(self._openers):
                self._state = "call"
                return True
            if not last and any(opener.startswith(text) for opener in self._openers):
                return False
            self._openers = ()
        starts = [self._buffer.find(opener) for opener in self._openers if opener in self._buffer]
        sure = len(self._buffer)
        if starts or (self._openers and not last):
            call_start = min(starts) if starts else undecided(self._buffer, self._openers)
            sure = len(self._buffer[:call_start].rstrip())
        if text := self._take(sure):
            parts.append(Text(text))
        if starts:
            self._state = "call"
        return bool(starts)

    def _call(self, parts: list[Part], last: bool) -> bool:
        closer = self._syntax.closer or ""
        if closer:
            ends = [match.start() for match in re.finditer(re.escape(closer), self._buffer)]
        else:
            ends = [len(self._buffer)] if last else []
        # An argument may hold the closer's own text, so a call is malformed only once the reply has ended.
        for end in ends:
            if call := self._parsed(self._buffer[:end].lstrip()):
                parts.append(call)
                self._take(end + len(closer))
                self._state = "text"
                self._after_markup = True
                return True
        if not last:
            return False
        length = ends[0] + len(closer) if ends else len(self._buffer)
        parts.append(Text(self._take(length)))
        self._state = "text"
        self.malformed = True
        return True

    def _parsed(self, text: str) -> ToolCall | None:
        parsed = self._syntax.parse(text, self._tools)
        if not parsed:
            return None
        name, values = parsed
        try:
            arguments = json.dumps(values, ensure_ascii=False, allow_nan=False)
            (name + arguments).encode()  # a JSON escape can spell half a surrogate pair
        except ValueError:
            return None
        return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)
