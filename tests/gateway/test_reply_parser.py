"""Replies that stray from their chat template's layout: which we read, and which come back as marked text."""

# ruff: noqa: RUF001
import json

import pytest

from rolltap.gateway.tokens.formats.family import shipped
from rolltap.gateway.tokens.parser import Markup, ReplyParser
from rolltap.gateway.types import reply_of
from rolltap.traces.types import Tool

SCHEMA = json.dumps({"type": "object", "properties": {"wall": {"type": "string"}, "coats": {"type": "integer"}}})
PAINT = ("paint", {"coats": 2})
OBJECT = '{"name": "paint", "arguments": {"coats": 2}}'


def parse(family, text, names=("paint",)):
    """Return the content, the calls and the mark, which must be the same for the whole text and for its characters."""
    results = []
    for pieces in ([text], list(text)):
        tools = [Tool(name, None, SCHEMA) for name in names]
        parser = ReplyParser(Markup(shipped(family), reasons=True, with_calls=True), tools)
        message = reply_of([part for piece in pieces for part in parser.feed(piece)] + parser.finish())
        calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
        results.append((message.content, calls, parser.malformed))
    assert results[0] == results[1]
    return results[0]


def dsml(text):
    return text.replace("§", "｜DSML｜")


def muse_body(name):
    coats = '<atem:parameter name="coats">2</atem:parameter>'
    return f'<|message|><atem:function_calls><atem:invoke name="{name}">{coats}</atem:invoke></atem:function_calls>'


INVOKE = '<§invoke name="paint">\n<§parameter name="coats" string="false">2</§parameter>\n</§invoke>\n'


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("granite3", f"<|tool_call|> [{OBJECT}]"),
        ("granite3", f"<tool_call>\n[\n  {OBJECT}\n]"),
        ("lfm", "<|tool_call_start|> [paint(coats=2)] <|tool_call_end|>"),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|>\n<|tool_call_begin|> functions.paint:0 "
            '<|tool_call_argument_begin|> {"coats": 2} <|tool_call_end|>\n<|tool_calls_section_end|>',
        ),
        ("deepseek_dsml", dsml(INVOKE)),
        ("deepseek_dsml", dsml(f"{INVOKE}</§tool_calls>")),
        ("deepseek_dsml", dsml(f"<§toolcalls>\n{INVOKE}</§tool_calls>")),
        ("deepseek_dsml", dsml(f"<§tool_calls>\n{INVOKE}</§tool_calls>".replace("§", "§ "))),
        ("gemma4", "<|tool_call>:paint{coats:2}<tool_call|>"),
        (
            "inkling",
            '<|content_thinking|>Two.<|end_message|><|content_invoke_tool_json|>{"name":"paint","args":{"coats":2}}'
            "<|end_message|>",
        ),
        ("muse", f" to=self<|message|>Two will do. to=paint{muse_body('paint')}"),
        ("muse", f" to=paint.wall{muse_body('paint.wall')}"),
    ],
)
def test_a_complete_call_in_a_looser_layout_is_read(family, text):
    assert parse(family, text) == ("", [PAINT], False)


@pytest.mark.parametrize("names", [("paint", "paint.door"), ("paint.wall",), ("sand",)])
def test_a_suffix_stays_unless_its_namespace_is_one_tool(names):
    _, [(name, _)], _ = parse("muse", f" to=paint.wall{muse_body('paint.wall')}", names)
    assert name == "paint.wall"


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("granite3", f"<|tool_call|>{OBJECT}"),
        ("lfm", "<|tool_call_start|>paint(coats=2)<|tool_call_end|>"),
        ("gemma4", "<|tool_call>paint{coats:2}<tool_call|>"),
        ("deepseek_v3", '<｜tool▁calls▁begin｜>paint<｜tool▁sep｜>{"coats": 2}<｜tool▁calls▁end｜>'),
        ("kimi_k2", '<|tool_calls_section_begin|>paint {"coats": 2}<|tool_calls_section_end|>'),
        ("kimi_k3", "<|open|>tools<|sep|><|open|>call<|sep|><|close|>call<|sep|><|close|>tools<|sep|>"),
    ],
)
def test_a_call_that_breaks_after_its_first_tag_is_marked(family, text):
    assert parse(family, text) == (text, [], True)


def qwen_call(arguments):
    return f"<tool_call>\n<function=paint>\n{arguments}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen_xml", qwen_call('<parameter=wall>\nnorth\n</parameter>\n<parameter name="coats">\n2\n</parameter>')),
        (
            "glm",
            "<tool_call>paint<arg_key>wall</arg_key><arg_value>north</arg_value>"
            "<arg_key>coats</arg_key>2</arg_value></tool_call>",
        ),
        (
            "deepseek_dsml",
            dsml(
                '<§tool_calls><§invoke name="paint"><§parameter name="wall" string="true">north</§parameter>'
                '<§parameter name="coats">2</§parameter></§invoke></§tool_calls>'
            ),
        ),
    ],
)
def test_an_argument_with_a_broken_opener_does_not_become_part_of_the_one_before(family, text):
    assert parse(family, text) == (text, [], True)


def test_a_value_may_hold_xml_whose_elements_are_named_like_arguments():
    xml = '<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>'
    text = qwen_call(f"<parameter=wall>\n{xml}\n</parameter>")
    assert parse("qwen_xml", text) == ("", [("paint", {"wall": xml})], False)


def test_texts_on_both_sides_of_a_call_do_not_run_together():
    assert parse("hermes", f"First. <tool_call>{OBJECT}</tool_call> Then.") == ("First.\nThen.", [PAINT], False)
