"""What a family's models really write, what requests ask of them, and a user's own family."""

import json
import random

import openai
import pytest

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.gateway.engines.base import Tokens
from rolltap.gateway.engines.embedded.masks import Grammars
from rolltap.gateway.settings import ModelSettings
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.grammar import reply_grammar
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.gateway.tokens.reply import Reply
from rolltap.gateway.types import Request
from rolltap.traces.samples import samples
from rolltap.traces.types import Message, Tool
from rolltap.trainer.data.sft import examples
from rolltap.trainer.export.tokenizer import write_tokenizer
from scripted import assistant, running, tool, user
from templates import FORECAST, ROUND_TRIP, Template, calling, published

HI = [user("Hi")]
SCHEMA = {
    "type": "object",
    "properties": {
        "version": {"$ref": "#/$defs/version"},
        "zip": {"oneOf": [{"type": "integer"}, {"type": "string"}]},
        "note": {"type": ["string", "null"]},
        "days": {"type": "array"},
    },
    "$defs": {"version": {"enum": ["3.9", "3.10"]}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": SCHEMA}}]
JSON_REPLY = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"type": "object", "title": "Sum"}}}


@pytest.fixture
async def rig(template, tmp_path):
    async with running(Codec(Template(template).files()), tmp_path) as rig:
        rig.engine.context_window = 32_000
        yield rig


def xml(*parameters):
    return f"<function=f>\n{''.join(parameters)}</function>\n"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


ZIP = f"<tool_call>\n{xml(parameter('zip', 1))}</tool_call>"
UNCLOSED = "<tool_call>\n" + xml("<parameter=note>\nhello\n", parameter("zip", 1)) + "</tool_call>"
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
ONE = '{"name": "f", "arguments": {"zip": 1}}'
HERMES = f"<tool_call>{ONE}</tool_call>"
LATE_CLOSER = xml(parameter("note", "hello\n" + parameter("zip", 1)))
BROKEN = [
    ("mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]{"zip": 1}, "note": "a"}'),
    (
        "glm4moe",
        "<tool_call>f<arg_key>zip</arg_key><arg_value>1</arg_value>a</arg_key><arg_value></arg_value></tool_call>",
    ),
    ("qwen3", '<tool_call>{"name": "f", "arguments": {"zip": 1, "zip": 2}}</tool_call>'),
    ("qwen3", '<tool_call>{"name": "f", "arguments": {"zip": 1}, "note": "a"}</tool_call>'),
    ("qwen3", '<tool_call>{"name": "", "arguments": {}}</tool_call>'),
]


@pytest.mark.parametrize(
    ("template", "said", "reasoning", "content", "arguments"),
    [
        ("gptoss", HARMONY + "final<|message|>Yes.", "Hm.", "Yes.", []),
        ("gptoss", HARMONY + 'commentary to=functions.f json<|message|>{"zip": 1}', "Hm.", "", [{"zip": 1}]),
        ("gemma4", "<|channel>thought\nHm.<channel|>Yes.", "Hm.", "Yes.", []),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes.", []),
        ("qwen3_8", f"Hm.\n{ZIP}", "Hm.", "", [{"zip": "1"}]),
        ("qwen3_8", f"Not {ZIP}.</think>No.", f"Not {ZIP}.", "No.", []),
        ("qwen3_coder", xml(parameter("zip", 10115)) + "</tool_call>", "", "", [{"zip": "10115"}]),
        ("qwen3_coder", xml(parameter("version", "3.10")), "", "", [{"version": "3.10"}]),
        ("qwen3_coder", xml(parameter("note", "null")), "", "", [{"note": None}]),
        ("qwen3_coder", xml(parameter("days", "[1, ")), "", xml(parameter("days", "[1, ")), None),
        ("qwen3_coder", UNCLOSED, "", UNCLOSED, None),
        ("qwen3_coder", xml(parameter("zip", 1) * 2), "", xml(parameter("zip", 1) * 2), None),
        ("qwen3_coder", LATE_CLOSER, "", LATE_CLOSER, None),
        ("qwen3_8", f"{ZIP} No, wait.", f"{ZIP} No, wait.", "", None),
        ("qwen3", f"Well.\n{HERMES}\nDone.", "", "Well.\nDone.", [{"zip": 1}]),
        *((template, said, "", said, None) for template, said in BROKEN),
        ("llama3_1", '{"name": "Ada", "parameters": {}}', "", '{"name": "Ada", "parameters": {}}', []),
        ("llama3_1", "[print(x=1)] is a list", "", "[print(x=1)] is a list", []),
        ("smollm2", f"<tool_call>[{ONE}, {ONE}]</tool_call>", "", "", [{"zip": 1}] * 2),
        ("llama3_1", '{"name": "Ada", "age": 36}', "", '{"name": "Ada", "age": 36}', []),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_replies_as_models_write_them(rig, said, reasoning, content, arguments, stream):
    """`arguments` is None for a malformed call."""
    rig.engine.script = [said]
    message = (await rig.ask(HI, tools=TOOLS, stream=stream)).message
    assert (getattr(message, "reasoning_content", ""), message.content or "") == (reasoning, content)
    assert [json.loads(call.function.arguments) for call in message.tool_calls or ()] == (arguments or [])
    assert rig.trace().calls[0].malformed == (arguments is None)


@pytest.mark.parametrize("template", ["glm5_3"])
async def test_a_token_that_opens_the_wrong_turn_is_followed_by_the_right_one(rig):
    rig.engine.script = [rig.ids("</think>Yes.<|observation|>")]
    await rig.ask(HI)
    await rig.ask([*HI, assistant("Yes."), user("Sure?")])
    assert rig.prompt_text().endswith("Yes.<|observation|><|user|>Sure?<|assistant|><think>")


@pytest.mark.parametrize("template", ["lfm2_v3", "gptoss", "llama3_1", "deepseekv3_v3", "phi4_mini"])
async def test_earlier_calls_are_all_in_the_prompt_though_the_template_would_drop_some(rig):
    first, second = (calling("f", json.dumps({"note": note}), note)["tool_calls"] for note in ("one", "two"))
    both = assistant("So.") | {"reasoning_content": "Hm.", "tool_calls": first + second}
    results = [{"role": "tool", "tool_call_id": note, "content": note.upper()} for note in ("one", "two")]
    await rig.ask([*HI, both, *results], tools=TOOLS)
    assert all(text in rig.prompt_text() for text in ('"one"', '"two"', "ONE", "TWO"))


@pytest.mark.parametrize("template", ["qwen3_8"])
@pytest.mark.parametrize("stop", ["END", "\n"])
async def test_a_stop_string_stops_only_the_answer(rig, stop):
    rig.engine.script = [f"a{stop}b\n</think>\n\nYes{stop}more"]
    message = (await rig.ask(HI, stop=stop)).message
    assert (message.reasoning_content, message.content) == (f"a{stop}b", "Yes")


@pytest.mark.parametrize("template", ["gptoss"])
async def test_markup_is_neither_searched_for_stop_strings_nor_shown_when_cut(rig):
    rig.engine.default = HARMONY + "final<|message|>The final word"
    assert (await rig.ask(HI, stop=["assistant", "final"])).message.content == "The "
    assert (await rig.ask(HI, max_tokens=len(rig.ids(HARMONY + "fin")))).message.content == ""


@pytest.mark.parametrize("template", ["deepseekv3_v5"])
async def test_a_later_system_message_is_shown_though_the_template_would_move_it_to_the_top(rig):
    await rig.ask(HI)
    await rig.ask([*HI, assistant("ok"), {"role": "system", "content": "Be brief."}, user("More.")])
    assert "Be brief." in rig.prompt_text().partition("ok")[2]


@pytest.mark.parametrize("template", ["gemma4"])
async def test_text_beside_a_call_does_not_end_the_turn_that_the_model_continues(rig):
    called = calling("f", "{}") | {"content": "Let me look."}
    await rig.ask([*HI, called, {"role": "tool", "tool_call_id": "abcdefghi", "content": "Sun"}], tools=TOOLS)
    assert rig.prompt_text().endswith("<tool_response|>") and "Let me look." in rig.prompt_text()


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("gptoss", ["Yes.<|return|>", "{}<|call|>"]),
        ("glm5_3", ["Yes.<|user|>", "</tool_call><|observation|>"]),
        ("deepseekv3_v3", ["Yes.<｜end▁of▁sentence｜>", "<｜tool▁calls▁end｜><｜end▁of▁sentence｜>"]),  # noqa: RUF001
    ],
)
async def test_another_models_replies_become_examples_that_end_as_this_one_does(codec_for, tmp_path, name, endings):
    codec = Codec(Template(name).files())
    async with running(codec_for("qwen2_5"), tmp_path) as rig:
        rig.engine.script = ["Yes.", '<tool_call>{"name": "f", "arguments": {}}</tool_call>']
        for ending in endings:
            await rig.ask(HI, episode := f"e{len(rig.engine.seen)}", tools=TOOLS)
            [example] = examples(rig.trace(episode), codec)
            assert codec.decode(example.input_ids).endswith(ending)


@pytest.mark.parametrize("name", ["gemma4", "glm5_3", "qwen3_coder", "lfm2_v2"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}),
        ({"properties": {"a": {"type": "object"}}}, {"a": {"b": [1, "c"]}}),
        ({"anyOf": [{"properties": {key: {"type": "integer"}}, "required": [key]} for key in "ab"]}, {"b": 1}),
        (
            {"properties": {"a": {"type": "integer"}, "b": {"type": "array", "items": {"$ref": "#/properties/a"}}}},
            {"b": [1]},
        ),
    ],
)
def test_a_grammar_allows_what_the_template_writes_for_valid_arguments(name, schema, arguments):
    codec = Codec((template := Template(name)).files())
    tools = (Tool("f", "F.", json.dumps(schema)),)
    request = Request(messages=(Message("user", "Hi"),), tools=tools, tool_choice="required")
    matcher = Grammars(codec, codec.vocabulary).matcher(reply_grammar(request, codec, codec.render(request)))
    said = template.said(HI, calling("f", arguments), "Hm.", [{"role": "tool", "content": "", "name": "f"}])
    reply = Reply(codec, request, "reasoning" if name == "glm5_3" else "answer")
    for token in codec.tokenizer.encode(said.replace("Hm.\n<channel", "Hm.<channel").lstrip()).ids:
        matcher.advance(token)
        reply.feed(Tokens([token], [0.0], weight_version=0))
    assert json.loads(reply.message().tool_calls[0].arguments) == arguments


@pytest.mark.parametrize(
    ("template", "first", "rest", "closed"),
    [
        ("qwen3", f"<tool_call>\n{ONE}\n</tool_call>", f"\n<tool_call>\n{ONE}\n</tool_call>", ""),
        ("lfm2_v2", "<|tool_call_start|>[f(zip=1)", ", f(zip=2)]<|tool_call_end|>", "]<|tool_call_end|>"),
    ],
)
async def test_without_parallel_calls_the_reply_ends_after_its_first(rig, first, rest, closed):
    rig.engine.script = [first + rest]
    message = (await rig.ask(HI, tools=TOOLS, parallel_tool_calls=False, stream=True)).message
    [call] = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    await rig.ask([*HI, message.model_dump(include={"role", "content", "tool_calls"}), result], tools=TOOLS)
    assert f"{first}{closed}<|im_end|>" in rig.prompt_text()
    assert len(samples(rig.trace())) == 1 and rig.trace().calls[0].ignored == ()


@pytest.mark.parametrize("template", ["qwen3"])
async def test_a_call_of_a_tool_that_is_not_allowed_is_refused(rig):
    rig.engine.script = [f"<tool_call>{ONE}</tool_call>"]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("g")]}}
    with pytest.raises(openai.BadRequestError, match="called f, which tool_choice rules out"):
        await rig.ask(HI, tools=[*TOOLS, tool("g")], tool_choice=only)


@pytest.mark.parametrize("template", ["qwen3"])
async def test_a_response_schema_is_shown_once_and_keeps_the_chain(rig):
    rig.engine.default = "{}"
    messages = [*HI]
    for options in ({}, {"response_format": JSON_REPLY}, {"response_format": JSON_REPLY}):
        await rig.ask(messages, **options)
        messages += [assistant("{}"), user("More.")]
    assert rig.prompt_text().count('"Sum"') == 1 and len(samples(rig.trace())) == 1
    await rig.ask(HI, "e2", response_format=JSON_REPLY)
    assert '"Sum"' in rig.prompt_text().partition("Hi")[0]


@pytest.mark.parametrize("template", ["qwen3_8"])
@pytest.mark.parametrize(("said", "reasoning"), [('{"a": 1}', ""), ('Hm.\n</think>\n\n{"a": 1}', "Hm.")])
async def test_a_server_may_apply_a_schema_before_or_after_the_reasoning(rig, said, reasoning):
    rig.engine.follows_schemas = True
    rig.engine.script = [said]
    message = (await rig.ask(HI, response_format=JSON_REPLY)).message
    assert (getattr(message, "reasoning_content", ""), message.content) == (reasoning, '{"a": 1}')


@pytest.mark.parametrize(
    ("template", "effort", "options"),
    [
        ("gptoss", "low", {"reasoning_effort": "low"}),
        ("gptoss", "xhigh", {"reasoning_effort": "high"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "low", {"reasoning_effort": "low"}),
        ("qwen3_8", "none", {"enable_thinking": False}),
        ("qwen3_5_nothink", "medium", {"enable_thinking": True}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
        ("deepseekv3_v5", "high", {"thinking": True}),
    ],
)
async def test_an_effort_becomes_the_nearest_that_the_template_knows(rig, template, effort, options):
    await rig.ask(HI, reasoning_effort=effort)
    settings = "".join(f"{{%- set {key} = {value!r} -%}}" for key, value in options.items())
    own = Template(template, settings + Template(template).source, tools=None)
    assert rig.prompt_text() == own.render(HI) and rig.trace().calls[0].ignored == ()


NESTED = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Bonn", "7"]},
        "note": {"type": "string", "maxLength": 5},
        "days": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 3}, {"type": "null"}]},
        "stops": {"type": "array", "maxItems": 3, "items": {"$ref": "#/$defs/stop"}},
    },
    "required": ["city", "days", "stops"],
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"wet": {"type": "boolean"}},
            "required": ["wet"],
            "additionalProperties": False,
        }
    },
}


def walk(codec, grammars, request, seed):
    """Sample under a request's grammar, as a model would that knows nothing but likes markup."""
    rng = random.Random(seed)
    prompt = codec.render(request)
    matcher = grammars.matcher(reply_grammar(request, codec, prompt))
    reply = Reply(codec, request, "reasoning" if codec.opens_reasoning(prompt) else "answer")
    [line_break] = codec.tokenizer.encode("\n").ids
    while not reply.finish:
        mask = int.from_bytes(matcher.mask(), "little")
        allowed = [token for token in range(codec.vocabulary) if mask >> token & 1]
        markup = [token for token in allowed if token >= 256]
        is_free_text = len(allowed) > 100 and line_break in allowed
        if is_free_text and not markup:  # its closer is spelt out
            closer = codec.family.calls[0].argument.partition("{value}")[2]
            tokens = codec.tokenizer.encode("x" + closer).ids
        else:
            tokens = [rng.choice(markup if is_free_text and markup else allowed)]
        for token in tokens:
            matcher.advance(token)
            reply.feed(Tokens([token], [0.0], weight_version=0))
        assert len(reply.ids) < 3000
    return reply


@pytest.mark.parametrize("name", [*ROUND_TRIP, "phi4_mini", "laguna", "gemma4"])
def test_what_a_familys_grammar_allows_reads_back_as_asked(name):
    if name not in published():
        pytest.skip("`make build/templates` fetches it")
    codec = Codec(Template(name).files())
    grammars = Grammars(codec, codec.vocabulary)
    asked = {"messages": (Message("user", "Go."),), "tools": (Tool("plan", "Plans.", json.dumps(NESTED)),)}
    for seed in range(6):
        reply = walk(codec, grammars, Request(**asked, tool_choice="required"), seed)
        message = reply.message()
        assert message.tool_calls and not message.content and not reply.malformed, codec.decode(reply.ids)
        for call in message.tool_calls:
            given = json.loads(call.arguments)
            assert given["city"] in ("Bonn", "7") and given["days"] in (1, 2, 3, None), codec.decode(reply.ids)
            assert all(stop in ({"wet": True}, {"wet": False}) for stop in given["stops"])
        reply = walk(codec, grammars, Request(messages=asked["messages"], response_schema='{"const": [1]}'), seed)
        assert reply.message().content == "[1]", codec.decode(reply.ids)


OWN_TEMPLATE = (
    "{% for offered in tools or [] %}{{ offered | tojson }}{% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls %}<|use|>{{ call.function.name }} {{ call.function.arguments | tojson }}"
    "{% endfor %}<|eot|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)


async def test_an_unknown_format_is_refused_until_one_file_describes_it(tmp_path):
    files = Template("own", OWN_TEMPLATE).files()
    async with running(Codec(files), tmp_path / "before") as rig:
        assert (await rig.ask(HI)).message.content == "ok"
        with pytest.raises(openai.BadRequestError, match=r"no family reads.*<\|use\|>proof_tool.*--family"):
            await rig.ask(HI, tools=FORECAST)
    with pytest.raises(RolltapError, match="hermes cannot read this model's tool calls"):
        Codec(files, "hermes")

    (tmp_path / "own.toml").write_text('[[calls]]\ncall = "<|use|>{name} {arguments}"\n')
    family = validated(ModelSettings, {"name": "any", "family": "own.toml"}, "", folder=tmp_path).family
    async with running(codec := Codec(files, family), tmp_path / "after") as rig:
        rig.engine.script = ['<|use|>forecast {"zip": "1"}']
        assert (await rig.ask(HI, tools=FORECAST)).message.tool_calls[0].function.arguments == '{"zip": "1"}'
    (merged := tmp_path / "merged").mkdir()
    write_tokenizer(merged, files, codec)
    assert Codec(read_model_files(str(merged))).family == codec.family


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[calls]]\ncall = "<x>{name}"', r"calls.0: call needs \{name\} and \{arguments\}"),
        ('[[calls]]\ncall = "<x>{nam}{arguments}"', r"no placeholder \{nam\}"),
        ('[[calls]]\ncall = "{object}"', "must begin with markup"),
        ('[[calls]]\ncall = "<x>{object}"\nseperator = ","', "Did you mean separator"),
        ('[[calls]]\ncall = "<x>{arguments}{name}"', "in that order"),
        ('[[calls]]\nopen = "<{n}>"\ncall = "{object}"', r"no placeholder \{n\}"),
        ('[[calls]]\ncall = "<x>{name}{arguments}"\nargument = "<{key}>{value};"', "argument has no effect"),
        ('[[calls]]\ncall = "<x>{name}{arguments}"\nquote = "~"', "quote has no effect"),
        ('[[calls]]\ncall = "<x>{name}{arguments}"\narguments_key = "args"', "arguments_key has no effect"),
        ("[[calls]\n", "line 1"),
    ],
)
def test_a_faulty_family_file_is_refused_with_the_place(tmp_path, text, cause):
    (tmp_path / "own.toml").write_text(text)
    with pytest.raises(RolltapError, match=f"own.toml.*{cause}"):
        validated(ModelSettings, {"name": "any", "family": str(tmp_path / "own.toml")}, "")
