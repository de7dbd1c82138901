"""A family as a response template, by which transformers' `parse_response` reads a well-formed reply as we do."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rolltap.gateway.tokens.chat_format import ChatFormat
from rolltap.gateway.tokens.formats.calls import around_arguments, pattern_of
from rolltap.gateway.tokens.formats.family import Layout, any_of

Field = dict[str, Any]

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_VALUE = rf'(?P<value>{_JSON_STRING}|(?P<nested>[\[{{](?:{_JSON_STRING}|(?&nested)|[^"\[\]{{}}])*[\]}}])|[^,]+)'
_AS_TEXT = {"name": "text", "args": {"strip": False}}


def response_template(form: ChatFormat, ends: Sequence[str]) -> dict[str, Any] | None:
    """`ends` are the tokens that stop a reply or pad it. Returns None if transformers cannot read such calls."""
    family = form.family
    if form.refusal or family.calls[0].arguments == "elements":
        return None
    end = any_of(ends).pattern if ends else r"\Z"
    content_end = rf"{end}|\s*(?:{any_of(family.silent_markup).pattern})\s*" if family.silent_markup else end
    fields = {
        "content": {"close_pattern": content_end, "content_args": {"strip": False}, "repeats": True, "join": ""},
        "tool_calls": _tool_calls(family.calls, end),
    }
    begun = [family.start]  # all that counts of the prompt is whether it ends with one of these
    if form.reasons:
        opener = family.reasoning.open.strip()
        fields["reasoning_content"] = {
            "open_pattern": ("" if family.reasoning.anywhere else r"\A\s*") + re.escape(opener),
            "close_pattern": rf"{re.escape(family.reasoning.close)}\s*|{end}",
        }
        begun.append(opener)
    anchor = rf"\A.*?(?=(?:(?:{any_of(begun).pattern})\s*)?\Z)" if any(begun) else r"\Z"
    return {"defaults": {"role": "assistant", "content": ""}, "start_anchor_pattern": anchor, "fields": fields}


def _tool_calls(layouts: Sequence[Layout], end: str) -> Field:
    first = layouts[0]
    alike = [layout for layout in layouts if _kind(layout) == _kind(first)]
    if _is_list(first):
        opener = _any_pattern(_at_start(layout) + _loose(layout.open[:-1]) + r"(?=\[)" for layout in alike)
        closer = _any_pattern(r"(?<=\])" + (_loose(layout.close[1:]) or f"(?={end})") for layout in alike)
        content, key = (
            ("python-call-list", "arguments") if first.arguments == "python" else ("json", first.arguments_key)
        )
        region: Field = {"open_pattern": opener, "close_pattern": closer, "content": content}
        return region | {"transform_each": True} | _call("{name}", f"{{{key}}}")
    region = {
        "open_pattern": _any_pattern(map(_call_start, alike)),
        "close_pattern": _any_pattern(_call_end(layout, end) for layout in alike) + rf"(?:\s+(?={end}))?",
        "repeats": True,
    }
    if "{object}" in first.call:
        return region | {"content": "json"} | _call("{content.name}", f"{{content.{first.arguments_key}}}")
    return region | _arguments(first) | _call("{name}", "{content}")


def _call_start(layout: Layout) -> str:
    head = _loose(around_arguments(layout)[0])
    if layout.unmarked:
        return r'\A\s*(?=\{"(?:name|type)")'
    if not layout.open:
        return rf"\s*{head}"
    later = rf"(?<={_loose(layout.open)}.+){_loose(layout.separator)}"
    return rf"(?:\s*{_loose(layout.open)}|{later})\s*" + (head or r"(?=\{)")


def _call_end(layout: Layout, end: str) -> str:
    head, tail = map(_loose, around_arguments(layout))
    if not (tail or layout.close):  # the JSON ends where the next call or the reply does
        return rf"(?<=\}})(?=\s*(?:{_any_pattern(filter(None, [re.escape(layout.opener), end]))}))"
    if not layout.close:
        return tail + (f"(?:{_loose(layout.separator)})?" if layout.separator.strip() else "")
    unnamed_head = re.sub(r"\?P<\w+>", "?:", head) or r"\{"
    tail = tail or r"(?<=\})"
    return rf"{tail}(?:\s*{_loose(layout.close)}|(?=\s*{_loose(layout.separator)}\s*{unnamed_head}))"


def _arguments(layout: Layout) -> Field:
    if layout.arguments == "json":
        return {"content": "json"}
    if layout.arguments == "bare_keys":
        return {"content": "json", "content_args": {"string_delims": [[layout.quote] * 2], "unquoted_keys": True}}
    options: Field = {"tag_pattern": rf"(?P<key>[\w.-]+)={_JSON_VALUE}", "value_parser": {"name": "json"}}
    if layout.arguments == "tags":
        before, after = layout.argument.split("{value}")
        value = r"\n?(?P<value>.*?)\n?" if before.endswith("\n") else "(?P<value>.*?)"
        options = {"tag_pattern": _loose(before) + value + _loose(after)}
        for group, text in (("is_text", "true"), ("type", "string")):
            if f"{{{group}}}" in before:
                options |= {"value_parser": {"name": "json"}}
                options |= {"value_parser_by": {"group": group, "parsers": {text: _AS_TEXT}}}
    return {"content": "xml-inline", "content_args": options}


def _call(name: str, arguments: str) -> Field:
    return {"transform": {"type": "function", "function": {"name": name, "arguments": arguments}}}


def _is_list(layout: Layout) -> bool:
    return layout.open.endswith("[") and layout.close.startswith("]")


def _kind(layout: Layout) -> tuple[object, ...]:
    """Layouts of one kind can share a field, which has one way to read its content."""
    return _is_list(layout), "{object}" in layout.call, layout.arguments, "".join(layout.argument.split())


def _at_start(layout: Layout) -> str:
    return r"\A\s*" if layout.unmarked else r"\s*"


def _loose(markup: str) -> str:
    return pattern_of(markup).pattern


def _any_pattern(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(patterns))})"
