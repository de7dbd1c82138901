"""What holds for all three of OpenAI's APIs: parsers under fuzzing, streams that add up, and errors."""

import copy
import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from rolltap.gateway.dialects.base import Route
from rolltap.gateway.dialects.chat import ChatDialect
from rolltap.gateway.dialects.completions import CompletionsDialect
from rolltap.gateway.dialects.responses import ResponsesDialect
from rolltap.gateway.types import Delta, Finished, Reasoning, RequestError, Started, Text, reply_of
from rolltap.traces.types import Call, Image, ToolCall
from scripted import tool, user

DIALECTS = {"chat": ChatDialect(), "responses": ResponsesDialect(), "completions": CompletionsDialect()}
URL = "data:image/png;base64,AAAA"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"type": "function", **tool("f", x="string")["function"]}
SETTINGS = {"model": "m", "temperature": 0.5, "top_p": 0.9, "stream": True}
BODIES = {
    "chat": {
        "messages": [
            user(
                [
                    {"type": "text", "text": "See"},
                    {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
                    {"type": "text", "text": "this"},
                ]
            ),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "done"},
        ],
        "tools": [tool("f", x="string")],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
        "stop": ["a"],
    },
    "responses": {
        "instructions": "Be brief.",
        "previous_response_id": "resp_0abc_e1",
        "input": [
            user(
                [
                    {"type": "input_text", "text": "See"},
                    {"type": "input_image", "image_url": URL, "detail": "low"},
                    {"type": "input_text", "text": "this"},
                ]
            ),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "text"},
            {"type": "function_call_output", "call_id": "1", "output": "done"},
            {"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}]},
        ],
        "tools": [FUNCTION, {"type": "custom", "name": "c", "format": {"type": "text"}}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
    },
    "completions": {"prompt": [[1, 2]], "n": 2, "stop": "a", "stream_options": {"include_usage": True}},
}


def parse(name, **changes):
    return parse_body(name, SETTINGS | BODIES[name] | changes)


def parse_body(name, body):
    return DIALECTS[name].parse(json.dumps(body).encode(), Route("", {}, {}, "served"))


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


_WORDS = st.sampled_from(
    [
        *("type", "role", "content", "text", "name", "tools", "function", "custom", "namespace", "id", "output"),
        *("user", "assistant", "tool", "message", "reasoning", "input_image", "grammar", "json_object", "", "\ud83d"),
    ]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=5,
)


def parses_or_is_refused(name, path, value):
    holder = {"body": json.loads(json.dumps(SETTINGS | BODIES[name]))}
    *way, last = ("body", *path)
    inner = holder
    for key in way:
        inner = inner[key]
    inner[last] = copy.deepcopy(value)
    try:
        exchange = parse_body(name, holder["body"])
    except RequestError as refusal:
        assert 400 <= refusal.status < 500 and json.loads(DIALECTS[name].error(refusal))["error"]["message"]
    else:
        assert all(isinstance(message.content, str) for message in exchange.request.messages)
        json.loads(exchange.whole(Finished((Call(call_id="c", episode_id="e"),))))


@pytest.mark.parametrize("name", DIALECTS)
@given(data=st.data(), value=_VALUES)
def test_a_body_with_anything_anywhere_parses_or_is_refused(name, data, value):
    parses_or_is_refused(name, data.draw(st.sampled_from(list(places(SETTINGS | BODIES[name])))), value)


@pytest.mark.parametrize("name", DIALECTS)
def test_a_body_with_a_blank_in_each_place_parses_or_is_refused(name):
    for path in places(SETTINGS | BODIES[name]):
        for value in (None, "", "x", [], {}, 0, 2**70, [{}]):
            parses_or_is_refused(name, path, value)


_TEXTS = st.text('a %s"\\\n\u2028é🦩', min_size=1, max_size=4)
_CALLS = st.builds(
    ToolCall,
    st.uuids().map(str),
    st.sampled_from(["f", "c", "n__f"]),
    st.sampled_from(["{}", '{"input": "a\\n"}', '{"x": "%d"}', "{"]),
)
_REPLIES = st.builds(
    list.__add__,
    st.lists(st.builds(Reasoning, _TEXTS), max_size=3),
    st.lists(st.builds(Text, _TEXTS) | _CALLS, max_size=5),
)


def both_ways(name, parts, finish, **changes):
    """A reply's streamed events and its whole body."""
    call = Call(call_id="c", episode_id="e", reply=reply_of(parts), finish_reason=finish, prompt_tokens=3)
    events = [Started("e", "c", 3), *(Delta(0, part) for part in parts), Finished((call,))]
    lines = b"".join(map(parse(name, **changes).event, events)).splitlines()
    streamed = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return streamed, json.loads(parse(name, **changes).whole(events[-1]))


@given(_REPLIES, _TEXTS)
def test_a_chat_stream_adds_up_to_the_whole_reply(parts, model):
    chunks, whole = both_ways("chat", parts, "stop", model=model)
    state = ChatCompletionStreamState()
    for chunk in chunks:
        assert chunk["model"] == model
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))

    def said(message):
        calls = [(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
        return message["role"], message.get("content") or "", message.get("reasoning_content"), calls

    assert said(state.current_completion_snapshot.choices[0].message.to_dict()) == said(whole["choices"][0]["message"])


_EVENT = TypeAdapter(ResponseStreamEvent)


@given(_REPLIES, st.sampled_from(["stop", "length"]))
def test_a_responses_stream_adds_up_to_the_whole_reply_and_reads_back_as_it(parts, finish):
    events, whole = both_ways("responses", parts, finish)
    state, sums = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit), {}
    for event in events:
        state.handle_event(_EVENT.validate_python(event))
        if "delta" in event:
            sums[event["item_id"]] = sums.get(event["item_id"], "") + event["delta"]
    output = whole["output"]
    assert events[-1]["response"] | {"created_at": 0} == whole | {"created_at": 0}
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for item in output:
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert sums.get(item["id"], "") == text
    assert parse("responses", input=output, instructions=None).request.messages == (reply_of(parts),)


def test_reasoning_after_text_comes_last_and_leaves_the_text_whole():
    events, _ = both_ways("responses", [Reasoning("a"), Text("b"), Reasoning("c"), Text("d")], "stop")
    output = [(item["type"], item["content"][0]["text"]) for item in events[-1]["response"]["output"]]
    assert output == [("reasoning", "a"), ("message", "bd"), ("reasoning", "c")]


@pytest.mark.parametrize("name", ["chat", "responses"])
def test_images_schemas_and_forced_tools_reach_the_request(name):
    request = parse(name).request
    message = next(message for message in request.messages if message.role == "user")
    assert (message.content, message.images) == ("See\nthis", (Image(URL, 3, "low"),))
    assert (request.tool_choice, request.required_tool, request.ignored) == ("required", "f", ())
    assert json.loads(request.response_schema) == SCHEMA


@pytest.mark.parametrize(("kind", "schema"), [("text", None), ("json_object", '{"type": "object"}')])
def test_formats_with_no_schema(kind, schema):
    assert parse("chat", response_format={"type": kind}).request.response_schema == schema
    assert parse("responses", text={"format": {"type": kind}}).request.response_schema == schema


@pytest.mark.parametrize(("name", "path"), [("chat", "chat/completions"), ("responses", "responses")])
async def test_a_token_engine_refuses_images_and_what_it_cannot_force(rig, name, path):
    body = BODIES[name] | {"previous_response_id": None}
    status, answer = await rig.post(f"/e/e1/v1/{path}", body)
    assert status == 400 and "image" in answer["error"]["message"]
    body["messages" if name == "chat" else "input"] = [user("hi")]
    status, answer = await rig.post(f"/e/e1/v1/{path}", body)
    assert (status, answer["error"]["param"]) == (400, "tool_choice")
    assert [(call.status, call.reply.content) for call in rig.trace().calls] == [("undelivered", "ok")]


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize(
    ("kind", "error_type", "code"),
    [
        ("busy", "rate_limit_error", "rate_limit_exceeded"),
        ("unauthorized", "invalid_request_error", "invalid_api_key"),
        ("failed", "server_error", None),
    ],
)
def test_error_shapes(name, kind, error_type, code):
    error = {"message": "why", "type": error_type, "param": None, "code": code}
    assert json.loads(DIALECTS[name].error(RequestError(kind, "why"))) == {"error": error}
