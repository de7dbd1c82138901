"""Split a reply's text into reasoning, content and tool calls as it arrives.

The result does not depend on how the text was cut into pieces, so a stream adds up to the whole reply. A call is known
to be malformed only when the reply ends, since until then its closing tag may be part of an argument.

transformers' streaming parser does not serve here: it cannot give a broken call back as text, and its templates drop
or join what they cannot read. A merged model gets a template for it all the same, from response_template.py.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from rolltap.gateway.tokens.formats.calls import ReadCall, Section, around_arguments, read_section
from rolltap.gateway.tokens.formats.family import Family, Layout, any_of
from rolltap.gateway.tokens.formats.ids import issued_id
from rolltap.gateway.types import Part, Reasoning, Text
from rolltap.traces.types import Tool, ToolCall

Opening = Literal["answer", "reasoning", "json_or_reasoning"]  # what the prompt has left the model to write first

_TAIL = 64  # characters, more than any closing markup has
_EARLY_READS = 64  # that may fail. Then calls wait for the end, since each such read starts over

_Kind = Literal["reasoning", "silent", "calls", "unmarked_calls"]
_State = Literal["text", "reasoning", "json_or_reasoning", "calls", "unmarked_calls", "calls_in_reasoning"]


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


class Markers:
    """Pieces of markup, each with what it begins. Of two that start in one place, the longer counts."""

    def __init__(self, kinds: dict[str, _Kind]) -> None:
        self.kinds = kinds
        self.pattern = any_of(kinds)

    def first(self, text: str, last: bool) -> tuple[int, str | None]:
        """Return how much of the text is surely no marker, and the marker that follows, if that is sure too."""
        sure = len(text) if last else undecided(text, self.kinds)
        found = self.pattern.search(text)
        return (found.start(), found[0]) if found and found.start() < sure else (sure, None)


class Markup:
    """What a parser looks for in one model's replies. With no family, they are plain text."""

    def __init__(self, family: Family | None, reasons: bool, with_calls: bool) -> None:
        self.start = family.start if family else ""
        self.layouts = family.calls if family and with_calls else ()
        self.reasoning_close = family.reasoning.close if family else ""
        self.calls_close = _last_markup(self.layouts[0]) if self.layouts else ""
        openers: dict[str, _Kind] = {layout.opener: "calls" for layout in self.layouts if not layout.unmarked}
        anywhere: dict[str, _Kind] = dict.fromkeys(family.silent_markup if family else (), "silent")
        leading: dict[str, _Kind] = {}
        if family and reasons:
            leading[self.reasoning_close] = "silent"
            (anywhere if family.reasoning.anywhere else leading)[family.reasoning.open.strip()] = "reasoning"
        leading |= {layout.opener or "{": "unmarked_calls" for layout in self.layouts if layout.unmarked}
        self.in_text = Markers(anywhere | openers)
        self.leading = Markers(leading)
        self.in_reasoning = Markers(openers | {self.reasoning_close: "silent"} if family else {})


class ReplyParser:
    """White space beside markup belongs to it. All other text is kept as it is, and a line break joins its pieces.

    With `hold_calls`, no call comes out before the reply ends.
    """

    def __init__(
        self, markup: Markup, tools: Sequence[Tool], opening: Opening = "answer", hold_calls: bool = False
    ) -> None:
        self.malformed = False
        self.first_call_end: int | None = None  # in all the text that was fed
        self._markup = markup
        self._tools = tools
        self._calls_close = "" if hold_calls else markup.calls_close
        self._state: _State = "text" if opening == "answer" else opening
        self._buffer = markup.start if opening == "answer" else ""
        self._unread: list[str] = []  # pieces that follow the buffer, and that cannot have settled anything
        self._tail = ""  # the last characters fed, in which closing markup may have begun
        self._fed = 0
        self._early_reads = 0
        self._after_markup = opening != "answer"
        self._may_lead = bool(markup.leading.kinds)  # no answer has begun
        self._cut_short = False
        self._has_text = False
        self._interrupted = False  # by markup, since the last text

    def feed(self, text: str) -> list[Part]:
        self._fed += len(text)
        self._unread.append(text)
        return self._read(last=False) if self._may_settle(text) else []

    def finish(self, text: str = "", cut_short: bool = False) -> list[Part]:
        """Read the last of the reply. `cut_short` says that the model did not end it."""
        self._fed += len(text)
        self._unread.append(text)
        self._cut_short = cut_short
        return self._read(last=True)

    def _may_settle(self, text: str) -> bool:
        """To read all that is held back for each token would take quadratic time."""
        if self._state in ("calls", "calls_in_reasoning"):
            close = self._calls_close if self._state == "calls" else self._markup.reasoning_close
            recent = self._tail + text
            self._tail = recent[-_TAIL:]
            return bool(close) and close in recent[-len(text) - len(close) :]
        if self._state == "unmarked_calls":
            return False
        return not (text.isspace() and (len(self._unread) > 1 or self._buffer))

    def _read(self, last: bool) -> list[Part]:
        self._buffer += "".join(self._unread)
        self._unread.clear()
        parts: list[Part] = []
        while self._step(parts, last):
            pass
        self._tail = self._buffer[-_TAIL:]
        return parts

    def _step(self, parts: list[Part], last: bool) -> bool:
        """Read on in the present state. Returns whether another step may read more."""
        if self._after_markup:
            self._buffer = self._buffer.lstrip()
            self._after_markup = not self._buffer
        match self._state:
            case "text":
                return self._leading(last) if self._may_lead and not self._at_marker(last) else self._text(parts, last)
            case "reasoning":
                return self._reasoning(parts, last)
            case "json_or_reasoning":
                if self._buffer:
                    self._state = "text" if self._buffer[0] in "{[" else "reasoning"
                return bool(self._buffer)
            case "calls_in_reasoning":
                return self._calls_in_reasoning(parts, last)
            case "calls" | "unmarked_calls":
                return self._last_calls(parts) if last else self._closed_calls(parts)

    def _at_marker(self, last: bool) -> bool:
        """Whether markup that may stand anywhere comes next, or yet may."""
        text = self._buffer.lstrip()
        return bool(text) and self._markup.in_text.first(text, last)[0] == 0

    def _leading(self, last: bool) -> bool:
        """Look for the markup that counts only in front of the answer."""
        text = self._buffer.lstrip()
        sure, marker = self._markup.leading.first(text, last)
        if sure == 0 and marker:
            self._enter(marker, self._markup.leading)
        elif sure or last:
            self._may_lead = False
        else:
            return False
        return True

    def _text(self, parts: list[Part], last: bool) -> bool:
        markers = self._markup.in_text
        in_a_header = self._cut_short and bool(self._markup.start)  # may be where it was cut. Half of one is no text
        sure, marker = markers.first(self._buffer, last and not in_a_header)
        text = self._buffer[:sure]
        if marker or (markers.kinds and not last):
            text = text.rstrip()
        if text:
            self._say(text, parts)
        self._buffer = self._buffer[len(text) :]
        if marker:
            self._enter(marker, markers)
        return bool(marker)

    def _say(self, text: str, parts: list[Part]) -> None:
        parts.append(Text("\n" + text if self._has_text and self._interrupted else text))
        self._has_text = True
        self._interrupted = False

    def _enter(self, marker: str, markers: Markers) -> None:
        kind = markers.kinds[marker]
        self._state = "text" if kind == "silent" else kind
        if kind in ("silent", "reasoning"):
            self._buffer = self._buffer.lstrip()[len(marker) :]
            self._after_markup = self._interrupted = True

    def _reasoning(self, parts: list[Part], last: bool) -> bool:
        sure, marker = self._markup.in_reasoning.first(self._buffer, last)
        if text := self._buffer[:sure].rstrip():
            parts.append(Reasoning(text))
        self._buffer = self._buffer[len(text) :]
        if marker == self._markup.reasoning_close:
            self._enter(marker, self._markup.in_reasoning)
        elif marker:
            self._state = "calls_in_reasoning"
        return bool(marker)

    def _calls_in_reasoning(self, parts: list[Part], last: bool) -> bool:
        """A call in reasoning is a draft, unless the model ends its reply with it, and never closes the reasoning."""
        close = self._markup.reasoning_close
        thought, closed, _ = self._buffer.partition(close)
        if last and not (closed or self._cut_short):
            section = read_section(self._buffer, self._markup.layouts, self._tools)
            if section and not self._buffer[section.end :].strip():
                self._take(section, parts)
                return True
            self.malformed = True
        if closed or last:
            parts.append(Reasoning(thought.rstrip()))
            self._buffer = self._buffer[len(thought) :]
            self._state = "reasoning"
        return bool(closed or last)

    def _closed_calls(self, parts: list[Part]) -> bool:
        """Read calls before the reply has ended, if they are in the usual layout and their closing markup has come."""
        if self._state != "calls" or not self._calls_close:
            return False
        section = read_section(self._buffer, self._markup.layouts[:1], self._tools)
        if not (section and section.closed):
            self._early_reads += 1
            if self._early_reads > _EARLY_READS:
                self._calls_close = ""
            return False
        self._take(section, parts)
        return True

    def _take(self, section: Section, parts: list[Part]) -> None:
        parts += map(_tool_call, section.calls)
        if section.calls and self.first_call_end is None:
            self.first_call_end = self._fed - len(self._buffer) + section.calls[0].end
        self._buffer = self._buffer[section.end :].lstrip()
        self._state = "text"
        self._may_lead = False
        self._after_markup = self._interrupted = True

    def _last_calls(self, parts: list[Part]) -> bool:
        """Read calls. From a broken one on, all is text: what looks like a later call may be inside its arguments."""
        unmarked = self._state == "unmarked_calls"
        layouts = [layout for layout in self._markup.layouts if layout.unmarked == unmarked]
        section = read_section(self._buffer, layouts, self._tools)
        offered = {tool.name for tool in self._tools}
        if section and unmarked and not all(call.name in offered for call in section.calls):
            section = None
        self._state = "text"
        self._may_lead = False
        if section:
            self._take(section, parts)
            if section.closed and not (unmarked and self._names_a_tool()):
                return True
        elif unmarked and not self._names_a_tool():
            return True
        if self._buffer:
            self._say(self._buffer.replace(self._markup.start, "", 1), parts)
            self._buffer = ""
            self.malformed = True
        return False

    def _names_a_tool(self) -> bool:
        """Whether the text begins like an unmarked call of one of the tools."""
        names = "|".join(re.escape(tool.name) for tool in self._tools)
        begun = rf'[\s;,\[]*(?:\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?:{names})"|(?:{names})\()'
        return bool(re.match(begun, self._buffer))


def _last_markup(layout: Layout) -> str:
    """Return the markup that ends a layout's calls, less any brackets, which arguments often hold."""
    last = (around_arguments(layout)[1] + layout.close).split()[-1:]
    return last[0].lstrip(")]") if last else ""


def _tool_call(call: ReadCall) -> ToolCall:
    return ToolCall(issued_id(call.own_id), call.name, json.dumps(call.arguments, ensure_ascii=False))
