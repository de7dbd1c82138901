"""Every published template that calls tools, in a conversation. `pytest -s` shows the table."""

import json
import re
from collections import Counter

import openai
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

from rolltap.gateway.engines.base import Tokens
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.reply import Reply
from rolltap.gateway.types import Request
from rolltap.traces.samples import samples
from rolltap.traces.types import Tool
from scripted import assistant, running, user
from templates import ARGUMENTS, END, FORECAST, ROUND_TRIP, Template, calling, published

THOUGHT = "Let me see."

# llama.cpp's copies of these change a list in place, which transformers' sandbox forbids as ours does.
REFUSED = {"Kimi-K2-Instruct", "Kimi-K2-Thinking"}


def calls_tools(template):
    return bool(re.search(r"tool_calls|function_calls|List of tools|<\|/?tool(_call)?\|>|xml_tools", template.source))


async def converse(rig, template, stream):
    """A call, an answer to its result, and a call after a second question."""
    episode = f"stream-{stream}"
    call_id = "functions.forecast:0" if "Kimi-K2" in template.name else "abcdefghi"
    result = {"role": "tool", "tool_call_id": call_id, "content": "Sunny"}
    turns = [
        (calling("forecast", ARGUMENTS, call_id), [result]),
        (assistant("It is sunny."), [user("And Bonn?")]),
        (calling("forecast", {"zip": "53111"}, call_id), [result]),
    ]
    history, sent, chain = [user("Berlin?")], [user("Berlin?")], ""
    for reply, later in turns:
        if "tool_calls" in reply:  # DeepSeek V3's templates open a section of calls only once in a conversation
            said = template.said(history[-1:], reply, THOUGHT, later)
        else:
            said = template.said(history, reply, THOUGHT)
        rig.engine.script = [rig.ids(said + "The gateway did not stop.</s>")]
        message = (await rig.ask(sent, episode, stream=stream, tools=FORECAST)).message
        check_prompt(rig.prompt_text(), template.render(history), chain)
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        expected = [tuple(call["function"].values()) for call in reply.get("tool_calls", ())]
        assert json.dumps(calls, sort_keys=True) == json.dumps(expected, sort_keys=True), said
        assert (message.content or "").strip() == reply["content"], said
        assert getattr(message, "reasoning_content", "") == (THOUGHT if THOUGHT in said else ""), said
        chain = rig.prompt_text() + said
        history += [reply, *later]
        ids = {"tool_call_id": message.tool_calls[0].id} if calls else {}
        sent += [message.model_dump(include={"role", "content", "tool_calls"}), later[0] | ids]
    [sample] = samples(rig.trace(episode))
    assert rig.gateway.codec.decode(sample.input_ids) == chain
    return THOUGHT in chain


def check_prompt(prompt, own, chain):
    if not chain and "Says the weather." in own:
        assert prompt == own
    elif not chain:  # the template leaves it to its user to list the tools
        assert "Says the weather." in prompt and prompt.partition("Berlin?")[2] == own.partition("Berlin?")[2]
    else:
        news = prompt.removeprefix(chain)
        assert prompt.startswith(chain) and own.endswith(news), (news, own[-len(news) - 40 :])
        # Nothing is missing in front of the news. Some of DeepSeek's templates forget the end token after one call.
        ends = rf"(?:{END.pattern}|<\|end\|>|tool▁call▁end｜>)$"  # noqa: RUF001
        assert re.search(ends, own.removesuffix(news)), (news, own[-len(news) - 40 :])


async def outcome(template, folder):
    codec = Codec(template.files())
    async with running(codec, folder) as rig:
        rig.engine.context_window = 32_000
        try:
            reasoned = [await converse(rig, template, stream) for stream in (False, True)]
        except Exception as error:
            if not codec.format.refusal:
                return codec.family.name, "WRONG", f"{type(error).__name__} {error}"[:600].replace("\n", " ")
            with pytest.raises(openai.BadRequestError, match="no family reads"):
                await rig.ask([user("Berlin?")], "refused", tools=FORECAST)
            return "", "refused", codec.format.refusal
    return codec.family.name, "holds", "with reasoning" if all(reasoned) else ""


async def test_every_template_that_calls_tools_holds_or_is_refused_by_name(tmp_path):
    with open(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")) as file:
        templates = [Template("smollm3", file.read()), *map(Template, published())]
    table = {}
    for template in templates:
        if calls_tools(template) and template.name != "mistral_v2":  # which names calls only to forbid them
            table[template.name] = await outcome(template, tmp_path / template.name)
            print("|", " | ".join([template.name, *table[template.name]]), "|")
        elif not re.match("idefics|llava|smolvlm", template.name):  # which take no plain text
            assert Codec(template.files()).format.family.name == "fallback", template.name
    counts = Counter(verdict for _, verdict, _ in table.values())
    print(dict(counts))
    assert {name: row for name, row in table.items() if row[1] != "holds" and name not in REFUSED} == {}
    assert counts["WRONG"] == 0 and counts["holds"] >= 0.95 * len(table) > 100


_BITS = ["\n", " ", '"', "'", "\\", "{", "}", "[", "]", ")", ",", "<", "7", "null", "true", "é", "😀"]
_BITS += ["</parameter>", "</tool_call>", "<tool_call>", "</arg_value>", "</invoke>", "</function>"]
TEXTS = st.lists(st.sampled_from(_BITS) | st.text(max_size=4), max_size=6).map("".join)
KEYS = st.from_regex(r"[a-h_][a-z0-9_-]{0,6}", fullmatch=True)
SCALARS = TEXTS | st.integers() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))
ANY_ARGUMENTS = st.dictionaries(KEYS, VALUES | st.none(), max_size=4)


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(own) for key, own in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [schema_of(own) for own in value]} if value else {}}
    return {"type": {str: "string", int: "integer", bool: "boolean", float: "number", type(None): "null"}[type(value)]}


def is_ambiguous(name, value):
    """Whether the template writes other arguments in the very same way."""
    if name == "MiniMax-M3":  # it marks no types and leaves out null, so a list must be of one type
        own = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
        mixed = isinstance(value, list) and len({json.dumps(schema_of(item)) for item in value}) > 1
        return value is None or mixed or any(is_ambiguous(name, item) for item in own)
    closed_twice = r"</(parameter|arg_value)>\s*</(function|tool_call|invoke)>"
    return any(re.search(closed_twice, own if isinstance(own, str) else json.dumps(own)) for own in value.values())


@pytest.mark.parametrize("name", ROUND_TRIP)
def test_any_arguments_cut_anywhere_parse_back_equal(name):
    if name not in published():
        pytest.skip("`make build/templates` fetches it")
    template = Template(name)
    codec = Codec(template.files())
    prompt_ids = codec.tokenizer.encode(template.render([user("Go.")])).ids

    @settings(max_examples=60)
    @given(ANY_ARGUMENTS.filter(lambda own: not is_ambiguous(name, own)), st.data())
    def check(arguments, data):
        result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "ok"}
        said = template.said([user("Go.")], calling("forecast", arguments), THOUGHT, [result])
        ids = codec.tokenizer.encode(said).ids
        request = Request(messages=(), tools=(Tool("forecast", None, json.dumps(schema_of(arguments))),))
        reply = Reply(codec, request, "reasoning" if codec.opens_reasoning(prompt_ids) else "answer")
        cuts = sorted(data.draw(st.sets(st.integers(1, len(ids) - 1), max_size=12)))
        for start, end in zip([0, *cuts], [*cuts, len(ids)], strict=True):
            reply.feed(Tokens(ids[start:end], [0.0] * (end - start), weight_version=0))
        message = reply.message()
        assert (message.content, reply.malformed, reply.finish) == ("", False, "tool_calls")
        [call] = message.tool_calls
        assert json.dumps(json.loads(call.arguments), sort_keys=True) == json.dumps(arguments, sort_keys=True)

    check()
