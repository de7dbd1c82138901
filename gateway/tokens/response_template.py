"""The rules by which transformers' `parse_response` reads a reply as `ReplyParser` does."""

import re
from collections.abc import Sequence
from typing import Any

from rolltap.gateway.settings import Family


def response_template(family: Family, reasons: bool, ends: Sequence[str]) -> dict[str, Any]:
    """`ends` are the tokens that stop a reply or pad it."""
    end = "|".join(map(re.escape, ends)) or r"\Z"
    fields = {
        "content": {"close_pattern": end, "content_args": {"strip": False}, "repeats": True, "join": ""},
        "tool_calls": {"repeats": True} | _tool_calls(family, end),
    }
    if reasons:
        fields["reasoning_content"] = {"open_pattern": r"\A\s*<think>", "close_pattern": rf"</think>\s*|{end}"}
    # As in the gateway, all that counts of the prompt is whether it ends by opening the reasoning.
    anchor = r"\A.*?(?=(?:<think>\s*)?\Z)" if reasons else r"\Z"
    return {"defaults": {"role": "assistant", "content": ""}, "start_anchor_pattern": anchor, "fields": fields}


def _tool_calls(family: Family, end: str) -> dict[str, Any]:
    def call(name: str, arguments: str) -> dict[str, Any]:
        return {"transform": {"type": "function", "function": {"name": name, "arguments": arguments}}}

    if family == "llama3":
        opener = r'\A\s*(?:<\|python_tag\|>|(?=\{"(?:name|type)"))'
        form = {"open_pattern": opener, "close_pattern": end, "content": "json"}
        return form | call("{content.name}", "{content.parameters}")
    if family == "qwen_xml":
        return {
            "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*</tool_call>\s*",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        } | call("{name}", "{content}")
    form = {"open_pattern": r"\s*<tool_call>", "close_pattern": r"</tool_call>\s*", "content": "json"}
    return form | call("{content.name}", "{content.arguments}")
