"""Find a model's family by proof: its own chat template writes a tool call, and the family must read that back."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.tokens.chat_format import ChatFormat, Wire
from rolltap.gateway.tokens.formats.calls import Section, read_section
from rolltap.gateway.tokens.formats.family import FALLBACK, PLACEHOLDER, Family, Layout, any_of, shipped, shipped_names
from rolltap.traces.types import Message, Tool, ToolCall

Render = Callable[[Wire], str]  # the chat template, with its generation prompt

_ARGUMENTS = {"word": "proof_word", "count": 7, "parts": [{"on": True}, "b c"], "zip": "10115"}
_PARTS = {"anyOf": [{"type": "string"}, {"type": "object", "properties": {"on": {"type": "boolean"}}}]}
_PROPERTIES = {
    "word": {"type": "string", "description": "A word."},
    "count": {"type": "integer", "description": "A count."},
    "parts": {"type": "array", "description": "Some parts.", "items": _PARTS},
    "zip": {"type": "string", "description": "A code."},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["word"]}
_TOOL = Tool("proof_tool", "proof_description", json.dumps(_SCHEMA))
_CALL = ToolCall("proof0001", _TOOL.name, json.dumps(_ARGUMENTS))
_OTHER_CALL = ToolCall("proof0002", _TOOL.name, '{"word": "proof_other"}')
_USER = Message("user", "proof_question")
_ANSWER = "proof_answer"
_THOUGHT = "proof_thought"
_RESULT = "proof_result"


def prove(render: Render, source: str, chosen: Family | None) -> ChatFormat:
    """Find the format of the chat template whose text is `source`. Raises if the user has chosen one that is wrong."""
    trial = _Trial(render, source)
    fallback = trial.with_reasoning(ChatFormat(shipped(FALLBACK)))
    if chosen == fallback.family:
        return fallback
    families = [chosen] if chosen else [shipped(name) for name in shipped_names() if name != FALLBACK]
    found = trial.written_format(families) if trial.forms else trial.known_format(families, trust=bool(chosen))
    if found:
        return found
    fails_on_tools = trial.error and re.search(r"\b(in|if) tools\b", source)
    has_format = trial.forms or trial.lists_tools or fails_on_tools
    if chosen and not has_format:
        raise RolltapError(f"family: the model's chat template has no tools, so it cannot be {chosen.name}")
    if chosen:
        raise RolltapError(f"family: {chosen.name} cannot read this model's tool calls. {trial.evidence()}")
    if not has_format:
        return fallback
    refusal = (
        f"no family reads this model's tool calls. {trial.evidence()} "
        "Describe them in a file and pass --family FILE.toml, or pass --family fallback"
    )
    return replace(fallback, refusal=refusal)


def find_calls(text: str, layouts: Sequence[Layout], tools: Sequence[Tool]) -> tuple[int, Section] | None:
    """Find the first calls in a rendered conversation, and where they start."""
    openers = "|".join(re.escape(layout.opener or "{") for layout in layouts)
    for opener in re.finditer(f"(?={openers})", text):
        section = read_section(text[opener.start() :], layouts, tools)
        if section and section.calls:
            return opener.start(), section
    return None


class _Trial:
    """Short conversations, rendered by one chat template."""

    def __init__(self, render: Render, source: str) -> None:
        self._render = render
        self._source = source
        self._unread_reasoning = ""
        self.error = ""  # the last that the template raised
        plain = ChatFormat(shipped("hermes"), lists_tools=True, writes_calls=True)
        self.lists_tools = _TOOL.name in self._text(plain, [_USER])
        plain = replace(plain, lists_tools=self.lists_tools)
        self._generation_prompt = self._after_question(plain, [])
        self._before_answer = self._after_question(plain, [Message("assistant", _ANSWER), _USER]).partition(_ANSWER)[0]
        self.error = ""
        forms = [
            replace(plain, arguments_as_text=as_text, calls_stand_alone=alone)
            for alone in (False, True)
            for as_text in (False, True)
        ]
        self.forms = [form for form in forms if "proof_word" in self._called(form)]  # in which it writes a call

    def written_format(self, families: Sequence[Family]) -> ChatFormat | None:
        for form in self.forms:
            for candidate in self._likeliest_first(form, families):
                if self._reads_back(candidate) and self._reads_reasoning(candidate):
                    return self._with_limits(self.with_reasoning(candidate))
        return None

    def known_format(self, families: Sequence[Family], trust: bool) -> ChatFormat | None:
        """Find the family of a template that writes no calls. Its models' calls are then written by the gateway."""
        for family in families:
            is_known = trust or self._names(family)
            form = ChatFormat(family, lists_tools=self.lists_tools)
            if is_known and family.calls[0].arguments in ("json", "python") and self._reads_back(form):
                return self.with_reasoning(form)
        return None

    def with_reasoning(self, form: ChatFormat) -> ChatFormat:
        reasoning = form.family.reasoning
        is_named = reasoning.open.strip() in self._source or reasoning.close in self._source
        return replace(form, reasons=is_named or _THOUGHT in self._called(form, reasoning=_THOUGHT))

    def evidence(self) -> str:
        if self._unread_reasoning:
            return f"Its chat template writes the reasoning before one as {self._unread_reasoning!r}."
        if self.forms:
            written = self._called(self.forms[0]).partition(_RESULT)[0]
            return f"Its chat template writes one as {written[:400]!r}."
        if self.error:
            return f"Its chat template fails on one: {self.error}."
        return "Its chat template lists tools, but does not show how they are called."

    def _likeliest_first(self, form: ChatFormat, families: Sequence[Family]) -> list[ChatFormat]:
        """Order the families, and each one's layouts, by how closely they match the template's call."""
        written = self._called(form)
        ranked = []
        for family in families:
            layouts = sorted(family.calls, key=lambda layout: _fit(layout, written), reverse=True)
            ranked.append(family.model_copy(update={"calls": tuple(layouts)}))
        ranked.sort(key=lambda family: (_fit(family.calls[0], written), self._names(family)), reverse=True)
        return [replace(form, family=family) for family in ranked]

    def _names(self, family: Family) -> bool:
        return any(text in self._source for text in family.known_by)

    def _reads_back(self, form: ChatFormat) -> bool:
        """Whether the tools and the result are shown, and the call reads back with no unknown markup in front."""
        written = self._called(form)
        found = find_calls(written, form.family.calls, [_TOOL])
        if not found or _RESULT not in written or _TOOL.name not in self._text(form, [_USER]):
            return False
        start, section = found
        before = _without_markup(written[:start], form.family)
        openings = (_without_markup(text, form.family) for text in (self._before_answer, self._generation_prompt))
        read = [(call.name, call.arguments) for call in section.calls]
        return read == [(_TOOL.name, _ARGUMENTS)] and any(opening.startswith(before) for opening in openings)

    def _reads_reasoning(self, form: ChatFormat) -> bool:
        marks = form.family.reasoning
        before, shown, after = self._called(form, reasoning=_THOUGHT).partition(_THOUGHT)
        if shown and not (before.rstrip().endswith(marks.open.strip()) and after.lstrip().startswith(marks.close)):
            self._unread_reasoning = f"{before[-40:]}...{after[:40]}"
            return False
        return True

    def _with_limits(self, form: ChatFormat) -> ChatFormat:
        several = self._called(form, calls=(_CALL, _OTHER_CALL))
        return replace(
            form,
            writes_several="proof_word" in several and "proof_other" in several,
            text_after_results=_ANSWER in self._called(form, content=_ANSWER).partition(_RESULT)[2],
            text_with_reasoning="proof_word" in self._called(form, content=_ANSWER, reasoning=_THOUGHT),
        )

    def _called(
        self, form: ChatFormat, calls: tuple[ToolCall, ...] = (_CALL,), content: str = "", reasoning: str = ""
    ) -> str:
        results = [Message("tool", _RESULT, tool_call_id=call.id) for call in calls]
        return self._after_question(form, [Message("assistant", content, reasoning, calls), *results])

    def _after_question(self, form: ChatFormat, messages: Sequence[Message]) -> str:
        return self._text(form, [_USER, *messages]).partition(_USER.content)[2]

    def _text(self, form: ChatFormat, messages: Sequence[Message]) -> str:
        try:
            return self._render(form.variables(messages, [_TOOL]))
        except Exception as error:
            self.error = describe(error)
            return ""


def _fit(layout: Layout, written: str) -> int:
    """Count the characters of a layout's markup, if it reads the call and the text has its very white space."""
    pieces = PLACEHOLDER.split(layout.open + layout.call)[::2] + PLACEHOLDER.split(layout.argument)[::2]
    fits = all(piece in written for piece in pieces) and find_calls(written, [layout], [_TOOL])
    return 1 + sum(map(len, pieces)) if fits else 0


def _without_markup(text: str, family: Family) -> str:
    reasoning = [family.reasoning.open.strip(), family.reasoning.close]
    return "".join(any_of([*family.silent_markup, *reasoning]).sub("", text).split())
