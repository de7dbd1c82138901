"""Gemini, as the google-genai SDK sees it."""

import asyncio
import json

import pytest
from google import genai
from google.genai import errors, types
from hypothesis import given, settings

from exchanges import (
    SCHEMA,
    assert_one_exact_chain,
    assert_parsed_or_refused,
    call_text,
    damaged,
    replies,
    tool_conversation,
)
from rolltap.gateway.dialects.base import Route
from rolltap.gateway.dialects.gemini import GeminiDialect
from rolltap.gateway.dialects.gemini_schema import json_schema
from rolltap.gateway.engines.base import EngineError
from rolltap.traces.samples import samples
from rolltap.traces.types import Image, Message, Sampling
from scripted import MODEL, running, until

_OWN_SCHEMA = {"type": "OBJECT", "properties": {"path": {"type": "STRING"}}}
_FUNCTIONS = [{"name": "read", "parameters": _OWN_SCHEMA}, {"name": "stat", "parameters_json_schema": SCHEMA}]
TOOLS = [{"function_declarations": _FUNCTIONS}]
PICTURE = {"inlineData": {"mimeType": "image/png", "data": "A-_A"}}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def client(url, key="none", version="v1beta"):
    return genai.Client(vertexai=False, api_key=key, http_options={"base_url": url, "api_version": version}).aio


@pytest.fixture
async def sdk(rig):
    async with client(f"{rig.url}/e/e1") as sdk:
        yield sdk


async def ask(sdk, contents, stream=False, **config):
    """The chunks of the reply. A whole one is one chunk."""
    if not stream:
        return [await sdk.models.generate_content(model="gemini", contents=contents, config=config)]
    chunks = await sdk.models.generate_content_stream(model="gemini", contents=contents, config=config)
    return [chunk async for chunk in chunks]


def parts_of(chunks, index=0):
    return [part for chunk in chunks for c in chunk.candidates if c.index == index for part in c.content.parts]


def text_of(chunks, index=0, thought=False):
    return "".join(part.text or "" for part in parts_of(chunks, index) if bool(part.thought) == thought)


def turn(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def call(name, **fields):
    return {"functionCall": {"name": name, "args": {"file_path": "a"}, **fields}}


def response(name, output, **fields):
    return {"functionResponse": {"name": name, "response": {"output": output}, **fields}}


HI = [turn("user", "hi")]


def exchange(alt="json", **fields):
    route = Route("/v1beta/models/g:streamGenerateContent", {"model": "g"}, {"alt": alt}, "served")
    return GeminiDialect().parse(json.dumps({"contents": HI} | fields).encode(), route)


@both_ways
@pytest.mark.parametrize(
    ("template", "thoughts"), [("smollm2", False), ("qwen3", True), ("qwen3", False), ("qwen3_coder", False)]
)
async def test_a_tool_conversation_is_one_chain_with_exact_ids(rig, sdk, template, thoughts, stream):
    tool_conversation(rig, template)
    config = {"system_instruction": "Be brief.", "tools": TOOLS, "thinking_config": {"include_thoughts": thoughts}}
    chat, message, answers = sdk.chats.create(model="gemini", config=config), "Look around.", []
    for _ in range(4):
        chunks = (
            [c async for c in await chat.send_message_stream(message)] if stream else [await chat.send_message(message)]
        )
        answers.append(chunks)
        calls = [part.function_call for part in parts_of(chunks) if part.function_call]
        results = [(c.name, {"result": f"of {c.args['path']}"}) for c in calls]
        message = [types.Part.from_function_response(name=name, response=body) for name, body in results] or "Thanks."

    assert_one_exact_chain(rig, calls=4)
    assert (len(chat.get_history()) > 8) == stream  # it keeps each chunk as a content
    assert (text_of(answers[0]), text_of(answers[0], thought=True)) == ("Both 🦩 files.", "Look first." * thoughts)
    ids = [tool_call.id for tool_call in rig.trace().calls[0].reply.tool_calls]
    found = [(c.id, c.name, c.args) for c in answers[0][-1].function_calls]
    assert found == [(ids[0], "read", {"path": "é.txt"}), (ids[1], "stat", {"path": "b.txt"})]
    assert all(f'{{"result": "of {path}"}}' in rig.prompt_text() for path in ("é.txt", "b.txt", "c.txt"))
    assert [json.loads(tool.parameters) for tool in rig.trace().calls[0].tools] == [SCHEMA, SCHEMA]
    usages = [chunks[-1].usage_metadata for chunks in answers]
    counts = [(len(generation.prompt_ids), len(given)) for generation, given in rig.engine.seen]
    assert [(usage.prompt_token_count, usage.candidates_token_count) for usage in usages] == counts


@both_ways
async def test_the_sdk_s_own_tool_loop_is_one_chain(rig, sdk, stream):
    paths = []

    def read(path: str) -> str:
        """Reads a file."""
        paths.append(path)
        return "words"

    rig.engine.script = [f"Both.\n{call_text('read', 'a')}\n{call_text('read', 'b')}", call_text("read", "c"), "Done."]
    chat = sdk.chats.create(model="gemini", config={"tools": [read]})
    chunks = [c async for c in await chat.send_message_stream("Go.")] if stream else [await chat.send_message("Go.")]
    assert text_of(chunks).endswith("Done.") and paths == ["a", "b", "c"]
    assert_one_exact_chain(rig, calls=3)


async def test_a_token_reaches_the_client_before_the_next_is_sampled(rig, sdk):
    go_on = asyncio.Event()
    rig.engine.script = [[*rig.ids("one"), go_on, *rig.ids(" two"), 2]]
    stream = await sdk.models.generate_content_stream(model="g", contents="hi")
    first = await anext(stream)
    assert (first.text, first.candidates[0].finish_reason, first.model_version) == ("one", None, "g")
    go_on.set()
    second, end = [chunk async for chunk in stream]
    assert (second.text, end.candidates[0].finish_reason) == (" two", "STOP")


@pytest.mark.parametrize("fault", [[], [EngineError("it died")]], ids=["whole", "broken"])
async def test_a_stream_without_alt_sse_is_a_json_array(rig, fault):
    rig.engine.script = [[*rig.ids("one two"), *fault, 2]]
    status, (*chunks, last) = await rig.post("/v1/models/org/name:streamGenerateContent", {"contents": HI})
    assert [chunk["candidates"][0]["content"]["parts"] for chunk in chunks] == [[{"text": "one"}], [{"text": " two"}]]
    assert (status, chunks[0]["modelVersion"]) == (200, "org/name")
    assert last["error"]["status"] == "UNAVAILABLE" if fault else last["candidates"][0]["finishReason"] == "STOP"


@both_ways
async def test_several_candidates(rig, sdk, stream):
    rig.engine.script = ["one two", "three"]
    chunks = await ask(sdk, "hi", stream, candidate_count=2)
    assert [text_of(chunks, index) for index in range(2)] == ["one two", "three"]
    assert chunks[-1].usage_metadata.candidates_token_count == 5


async def test_a_system_message_in_mid_history_stays_in_place(rig, sdk):
    await ask(sdk, [*HI, turn("model", "ok"), turn("system", "Now rhyme."), turn("user", "more")])
    assert "ok<|im_end|>\n<|im_start|>system\nNow rhyme.<|im_end|>\n<|im_start|>user\nmore" in rig.prompt_text()


@pytest.mark.parametrize("template", ["qwen3"])
@pytest.mark.parametrize("turns", [["t12"], ["12t"], ["2t1"], ["t", "2", "1"]], ids="-".join)
async def test_results_come_next_to_their_calls_and_text_after(rig, sdk, turns):
    parts = {"t": "Hurry.", "1": response("read", "one"), "2": response("stat", "two")}
    later = [turn("user", *(parts[key] for key in keys)) for keys in turns]
    await ask(sdk, [*HI, turn("model", call("read"), call("stat")), *later])
    assert rig.prompt_text().endswith(
        '{"file_path": "a"}}\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\none\n</tool_response>\n'
        "<tool_response>\ntwo\n</tool_response><|im_end|>\n"
        "<|im_start|>user\nHurry.<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("call_ids", "results"),
    [
        (["", ""], [("1st", ""), ("2nd", "")]),
        (["a", "b"], [("2nd", "b"), ("1st", "a")]),
        (["a", "b"], [("2nd", ""), ("1st", "a")]),
        (["", ""], [("1st", "the client's own"), ("2nd", "another")]),
    ],
)
def test_each_result_gets_its_call_s_id(call_ids, results):
    calls = turn("model", *(call("read", id=call_id) for call_id in call_ids))
    responses = turn("user", *(response("read", output, id=call_id) for output, call_id in results))
    reply, *messages = exchange(contents=[calls, responses]).request.messages
    first, second = (tool_call.id for tool_call in reply.tool_calls)
    assert first != second
    assert [(m.content, m.tool_call_id, m.name) for m in messages] == [("1st", first, "read"), ("2nd", second, "read")]


@both_ways
async def test_a_malformed_tool_call_is_text_and_is_recorded(rig, sdk, stream):
    rig.engine.script = [said := 'So <tool_call>{"name": "read", oops}</tool_call>']
    chunks = await ask(sdk, "hi", stream, tools=TOOLS)
    assert (text_of(chunks), chunks[-1].function_calls) == (said, None)
    assert rig.trace().calls[0].malformed


async def test_a_token_count_equals_the_real_call_s_prompt(rig, sdk):
    count = await sdk.models.count_tokens(model="g", contents="hi")
    await ask(sdk, "hi")
    assert count.total_tokens == len(rig.engine.seen[0][0].prompt_ids)

    # The SDK cannot count tools or a system prompt, but the API can.
    rig.engine.script = [call_text("read", "a")]
    body = {"contents": HI, "tools": TOOLS, "systemInstruction": turn("", "Be brief.")}
    for _ in range(2):  # the second holds a reply whose sampled ids are not those that its text would get
        _, counted = await rig.post("/e/e1/v1beta/models/g:countTokens", {"generateContentRequest": body})
        _, answer = await rig.post("/e/e1/v1beta/models/g:generateContent", body)
        assert counted == {"totalTokens": len(rig.engine.seen[-1][0].prompt_ids)}
        body["contents"] = [*HI, answer["candidates"][0]["content"], turn("user", response("read", "found"))]
    assert len(rig.trace().calls) == 3


@both_ways
@pytest.mark.parametrize(
    ("config", "ending"),
    [({"stop_sequences": ["o thr"]}, ("one tw", "STOP")), ({"max_output_tokens": 2}, ("one two", "MAX_TOKENS"))],
)
async def test_why_a_reply_ended(rig, sdk, stream, config, ending):
    rig.engine.script = ["one two three"]
    chunks = await ask(sdk, "hi", stream, **config)
    assert (text_of(chunks), chunks[-1].candidates[0].finish_reason) == ending


@both_ways
async def test_the_context_window(rig, sdk, stream):
    await ask(sdk, "hi", stream, max_output_tokens=rig.engine.context_window)
    generation = rig.engine.seen[0][0]
    assert generation.max_tokens == rig.engine.context_window - len(generation.prompt_ids)
    wording = r"The input token count \(5\d{3}\) exceeds the maximum number of tokens allowed \(4096\)"
    with pytest.raises(errors.ClientError, match=wording) as error:
        await ask(sdk, "word " * 5000, stream)
    assert (error.value.code, error.value.status) == (400, "INVALID_ARGUMENT")


async def test_a_reply_that_the_client_gave_up_on_is_not_trained(rig, sdk):
    rig.engine.script = [[500, asyncio.Event()]]
    waiting = asyncio.create_task(ask(sdk, "hi"))
    await until(lambda: rig.engine.seen and rig.engine.seen[0][1])
    waiting.cancel()
    await until(lambda: not rig.engine.running and rig.has_recorded_a_call())
    await ask(sdk, "hi")
    assert [row.status for row in rig.trace().calls] == ["undelivered", "delivered"]
    [sample] = samples(rig.trace())
    assert 500 not in sample.input_ids


@both_ways
async def test_an_engine_fault_is_a_server_error(rig, sdk, stream):
    rig.engine.script = [[500, EngineError("it died")]]
    with pytest.raises(errors.ServerError, match="it died"):
        await ask(sdk, "hi", stream)


@pytest.mark.parametrize(
    ("config", "options", "ignored"),
    [
        ({"includeThoughts": True}, {}, []),
        ({"thinkingBudget": 0}, {"enable_thinking": False}, []),
        ({"thinkingBudget": -1}, {"enable_thinking": True}, []),
        ({"thinkingBudget": 8192}, {"enable_thinking": True}, ["thinkingBudget"]),
        ({"thinkingLevel": "HIGH"}, {"enable_thinking": True, "reasoning_effort": "high"}, []),
    ],
)
def test_thinking_is_the_template_s_option(config, options, ignored):
    request = exchange(generationConfig={"thinkingConfig": config}).request
    assert json.loads(request.template_options) == options
    assert [name.rpartition(".")[2] for name in request.ignored] == ignored


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"mode": "NONE"}, ("none", None, [])),
        ({"mode": "any"}, ("required", None, [])),
        ({"mode": "ANY", "allowedFunctionNames": ["stat"]}, ("required", "stat", [])),
        ({"mode": "VALIDATED", "allowedFunctionNames": ["stat"]}, ("auto", None, ["allowedFunctionNames", "mode"])),
    ],
)
def test_function_calling_modes(config, expected):
    request = exchange(tools=TOOLS, toolConfig={"functionCallingConfig": config}).request
    ignored = [name.rpartition(".")[2] for name in request.ignored]
    assert (request.tool_choice, request.required_tool, ignored) == expected


@pytest.mark.parametrize(
    ("config", "schema"),
    [
        ({"responseMimeType": "application/json", "responseSchema": _OWN_SCHEMA}, SCHEMA),
        ({"responseMimeType": "application/json", "responseJsonSchema": SCHEMA}, SCHEMA),
        ({"responseMimeType": "application/json"}, {"anyOf": [{"type": "object"}, {"type": "array"}]}),
        ({"responseMimeType": "text/plain"}, None),
    ],
)
def test_structured_output(config, schema):
    request = exchange(generationConfig=config).request
    assert (json.loads(request.response_schema or "null"), request.ignored) == (schema, ())


def test_gemini_s_schema_becomes_json_schema():
    properties = {
        "type": {"type": "INTEGER", "enum": ["1"], "nullable": True},
        "my_list": {"type": "ARRAY", "min_items": "1", "items": {"any_of": [{"ref": "#/defs/a_b"}]}},
    }
    defs = {"a_b": {"type": "OBJECT", "default": {"type": "KEPT", "as_is": 1}}}
    schema = json_schema({"type": "OBJECT", "properties": properties, "property_ordering": ["my_list"], "defs": defs})
    assert list(schema.pop("properties").items()) == [
        ("my_list", {"type": "array", "minItems": 1, "items": {"anyOf": [{"$ref": "#/$defs/a_b"}]}}),
        ("type", {"type": ["integer", "null"], "enum": [1, None]}),
    ]
    assert schema == {"type": "object", "$defs": {"a_b": {"type": "object", "default": {"type": "KEPT", "as_is": 1}}}}


def test_snake_case_and_single_items_in_place_of_lists():
    request = exchange(
        system_instruction={"parts": {"text": "Be brief."}},
        contents={"parts": {"function_response": {"name": "f", "response": {"exit_code": 0}}}},
        generation_config={"max_output_tokens": 5, "top_p": 0.5, "temperature": 0, "seed": 3, "stop_sequences": "x"},
    ).request
    assert request.messages == (Message("system", "Be brief."), Message("tool", '{"exit_code": 0}', name="f"))
    assert request.sampling == Sampling(temperature=0, top_p=0.5, max_tokens=5, seed=3, stop=("x",))
    assert request.ignored == ()


def test_fields_with_no_effect_are_recorded():
    parts = [{"text": "a", "thoughtSignature": "c2ln"}, {"executableCode": {"code": "1"}}]
    fields = {"tools": [{"googleSearch": {}}], "safetySettings": [{"category": "x"}]}
    assert exchange(contents=[*HI, turn("model", *parts)], **fields).request.ignored == (
        "contents.parts.executableCode",
        "contents.parts.thoughtSignature",
        "contents.prefill",
        "safetySettings",
        "tools.googleSearch",
    )


def test_images_keep_their_places():
    linked = {"fileData": {"mimeType": "image/png", "fileUri": "https://example.com/a.png"}}
    contents = [turn("user", response("f", "Seen.", parts=[PICTURE]), "ab", linked, "c")]
    shown, said = exchange(contents=contents).request.messages
    assert shown == Message("tool", "Seen.", name="f", images=(Image("data:image/png;base64,A+/A", 5),))
    assert said == Message("user", "ab\nc", images=(Image("https://example.com/a.png", 2),))


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"contents": []}, "contents"),
        ({"contents": [turn("wizard", "x")]}, "contents[0].role"),
        ({"contents": [turn("user", call("f"))]}, "functionCall"),
        ({"contents": [turn("model", response("f", "x"))]}, "functionResponse"),
        ({"contents": [turn("user", PICTURE)]}, "image"),
        ({"contents": [turn("user", {"inlineData": {"mimeType": "audio/wav", "data": ""}})]}, "audio/wav"),
        ({"contents": [turn("user", {"fileData": {"mimeType": "video/mp4", "fileUri": "f"}})]}, "video/mp4"),
        ({"cachedContent": "cachedContents/1"}, "cachedContent"),
        ({"generationConfig": {"topP": 1, "top_p": 1}}, "topP"),
        ({"generationConfig": {"candidateCount": 0}}, "candidateCount"),
        ({"generationConfig": {"responseSchema": {}, "responseJsonSchema": {}}}, "responseSchema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_is_refused_is_named(rig, fields, names):
    status, body = await rig.post("/v1beta/models/g:generateContent", {"contents": HI} | fields)
    assert (status, body["error"]["code"], body["error"]["status"]) == (400, 400, "INVALID_ARGUMENT")
    assert names in body["error"]["message"]


@pytest.mark.parametrize("version", ["v1beta", "v1"])
async def test_models_and_unknown_routes(rig, version):
    async with client(rig.url, version=version) as sdk:
        [model] = [model async for model in await sdk.models.list()]
        assert (model.name, model.input_token_limit) == (f"models/{MODEL}", 4096)
        assert (await sdk.models.get(model="gemini")).name == "models/gemini"
        assert (await sdk.models.generate_content(model=model.name, contents="hi")).text == "ok"
        with pytest.raises(errors.ClientError) as error:
            await sdk.models.embed_content(model="g", contents="x")
    assert (error.value.code, error.value.status) == (404, "NOT_FOUND")


async def test_an_episode_s_key_names_the_episode(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path, admin_key="admin") as rig:
        _, episode = await rig.post("/episodes", {}, key="admin")
        async with client(rig.url, episode["api_key"]) as sdk, client(rig.url, "wrong") as stranger:
            await ask(sdk, "hi")
            with pytest.raises(errors.ClientError, match="UNAUTHENTICATED"):
                await ask(stranger, "hi")
        await rig.post(f"/v1beta/models/g:generateContent?key={episode['api_key']}", {"contents": HI})
        assert len(rig.trace(episode["episode_id"]).calls) == 2


_ODD_SCHEMA = {"type": "INTEGER", "nullable": True, "enum": ["1"], "anyOf": [{"ref": "a"}], "minItems": "1"}
_FULL = {
    "systemInstruction": turn("user", "s"),
    "contents": [
        turn("user", "u", PICTURE),
        turn("model", {"text": "t", "thought": True}, call("read", id="1"), call("read")),
        turn("user", response("read", "r", parts=[PICTURE]), response("read", "r", id="1")),
    ],
    "tools": [*TOOLS, {"googleSearch": {}}],
    "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["read"]}},
    "generationConfig": {
        "candidateCount": 2,
        "responseMimeType": "application/json",
        "responseSchema": {"properties": {"a": _ODD_SCHEMA}, "propertyOrdering": ["a"]},
        "thinkingConfig": {"thinkingBudget": 1},
    },
}


@settings(max_examples=600)
@given(damaged(_FULL))
def test_any_body_parses_or_is_refused(body):
    assert_parsed_or_refused(exchange, body)


@pytest.mark.parametrize("alt", ["sse", "json"])
@given(replies(choices=2))
def test_a_stream_adds_up_to_the_whole_reply(alt, events):
    writer = exchange(alt, generationConfig={"thinkingConfig": {"includeThoughts": True}})
    whole, data = json.loads(writer.whole(events[-1])), b"".join(map(writer.event, events))
    if alt == "sse":
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in data.split(b"\r\n\r\n")[:-1]]
    else:
        chunks = json.loads(data)
    assert not any("finishReason" in candidate for chunk in chunks[:-1] for candidate in chunk["candidates"])

    def sent_back(responses, index):
        contents = [c.pop("content") for item in responses for c in item["candidates"] if c["index"] == index]
        return exchange(contents=contents).request.messages

    for index, recorded in enumerate(events[-1].calls):
        assert (messages := sent_back(chunks, index)) == sent_back([whole], index)
        assert (messages[0].content, messages[0].reasoning) == (recorded.reply.content, recorded.reply.reasoning)
    assert chunks[-1] == whole
