"""The Responses API, as the openai SDK and Codex see it."""

import asyncio
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from openai_checks import assert_one_exact_chain, calling
from rolltap.gateway.engines.base import EngineError
from rolltap.traces.samples import samples
from rolltap.traces.types import Message
from scripted import assistant, tool, until, user

READ = {"type": "function", **tool("read", path="string")["function"]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files.", "format": GRAMMAR}

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def template():
    return "qwen3"


def result(call, output):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": output}


def sent_back(response):
    return [item.model_dump(exclude_unset=True, warnings=False) for item in response.output]


async def respond(rig, items, stream=False, episode="e1", **options):
    responses = rig.client(episode).responses
    if not stream:
        return await responses.create(model="any", input=items, **options)
    async with responses.stream(model="any", input=items, **options) as events:
        return [event async for event in events][-1].response


async def raw_events(rig, **body):
    async with rig.http.post(f"{rig.url}/e/e1/v1/responses", json=body | {"stream": True}) as response:
        assert response.status == 200
        blocks = [block.split("\n") for block in (await response.text()).split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    return events


@both_ways
@pytest.mark.parametrize("by_id", [False, True], ids=["history", "previous_response_id"])
async def test_a_tool_conversation_is_one_chain_with_exact_ids(rig, stream, by_id):
    rig.engine.script = [
        f"<think>\nLook first.\n</think>\n\nReading both.\n{calling('read', path='é.py')}\n{calling('read', path='b')}",
        calling("patch", input='-a\n+"b"\n'),
        [*rig.ids("he"), *rig.ids("llo"), 2],
        "Bye.",
    ]
    history, replies = [], []

    async def turn(*items):
        history.extend(items)
        earlier = {"previous_response_id": replies[-1].id} if by_id and replies else {}
        sent = list(items) if by_id else history
        replies.append(await respond(rig, sent, stream, instructions="Be brief.", tools=[READ, PATCH], **earlier))
        history.extend(sent_back(replies[-1]))
        return replies[-1]

    thought, said, first, second = (await turn(user("Fix it."))).output
    assert (thought.content[0].text, said.content[0].text) == ("Look first.", "Reading both.")
    assert [(c.name, json.loads(c.arguments)["path"]) for c in (first, second)] == [("read", "é.py"), ("read", "b")]
    assert [first.call_id, second.call_id] == [call.id for call in rig.trace().calls[0].reply.tool_calls]
    (patch,) = (await turn(result(first, "one"), result(second, [{"type": "input_text", "text": "two"}]))).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '-a\n+"b"\n')
    assert (await turn(result(patch, "patched"))).output_text == "hello"
    usage = (await turn(user("Thanks."))).usage

    assert_one_exact_chain(rig)
    generation, given = rig.engine.seen[-1]
    assert (usage.input_tokens, usage.output_tokens) == (len(generation.prompt_ids), len(given))
    assert [rig.prompt_text().count(text) for text in ("Be brief.", "\none\n", "\ntwo\n", "patched")] == [1] * 4


async def test_a_free_form_tool_is_offered_with_its_grammar(rig):
    await respond(rig, "hi", tools=[PATCH])
    assert all(text in rig.prompt_text() for text in ("Edits files.", "start: hunk+", '"required": ["input"]'))
    assert rig.trace().calls[0].ignored == ("tools.format",)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"diff": "x"}, '{"diff": "x"}'),
        ({"input": "x", "more": 1}, '{"input": "x", "more": 1}'),
        ({"input": 1}, '{"input": 1}'),
        ({"input": '{"diff": "x"}'}, '{"diff": "x"}'),
        ({"input": ""}, ""),
    ],
)
async def test_a_free_form_call_keeps_the_chain_whatever_its_arguments(rig, arguments, text):
    rig.engine.script = [calling("patch", **arguments)]
    (call,) = (await respond(rig, "hi", tools=[PATCH])).output
    assert (call.type, call.input) == ("custom_tool_call", text)
    bare = {"type": call.type, "call_id": call.call_id, "name": call.name, "input": call.input}
    await respond(rig, [user("hi"), bare, result(call, "no")], tools=[PATCH])
    assert_one_exact_chain(rig)
    first, second = rig.trace().calls
    assert second.messages[0].tool_call_id == first.reply.tool_calls[0].id


async def test_tools_in_namespaces_and_hosted_tools(rig):
    spaces = [{"type": "namespace", "name": name, "description": f"On {name}.", "tools": [READ]} for name in "ab"]
    tools = [READ, *spaces, {"type": "web_search"}]
    rig.engine.script = [calling("b__read", path="x") + calling("read", path="y")]
    response = await respond(rig, "hi", tools=tools)
    assert [(call.namespace, call.name) for call in response.output] == [("b", "read"), (None, "read")]
    await respond(rig, [user("hi"), *sent_back(response), *(result(c, "ok") for c in response.output)], tools=tools)
    assert_one_exact_chain(rig)
    call = rig.trace().calls[0]
    assert [offered.name for offered in call.tools] == ["read", "a__read", "b__read"]
    assert call.ignored == ("tools.web_search",) and "On b." in rig.prompt_text()


async def test_a_request_shaped_as_codex_sends_it(rig):
    def message(role, *texts):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}

    events = await raw_events(
        rig,
        instructions="You code.",
        input=[
            {"type": "additional_tools", "role": "developer", "tools": [PATCH]},
            message("developer", "Rules.", "More rules."),
            message("user", "Go."),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAA"},
            {"type": "web_search_call", "status": "completed"},
            message("assistant", "Went.") | {"phase": "final_answer"},
            {"type": "agent_message", "content": [{"type": "input_text", "text": "Again."}]},
        ],
        tools=[READ | {"strict": False}],
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning=None,
        include=[],
        prompt_cache_key="k",
    )
    call = rig.trace().calls[0]
    assert events[-1]["type"] == "response.completed"
    assert [m.content for m in call.messages] == ["You code.", "Rules.\nMore rules.", "Go.", "Went.", "Again."]
    assert [offered.name for offered in call.tools] == ["read", "patch"]
    assert set(call.ignored) == {
        *("input.encrypted_content", "input.phase", "input.web_search_call"),
        *("prompt_cache_key", "tools.format"),
    }


async def test_every_event_fits_the_sdk_s_schema(rig):
    rig.engine.script = [f"<think>Hm, 100%.</think>So 🦩.{calling('read', path='a')}{calling('patch', input='b')}"]
    events = await raw_events(rig, input="hi", tools=[READ, PATCH])
    schema = TypeAdapter(ResponseStreamEvent)
    for event in events:
        schema.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = Response.model_validate(events[-1]["response"]).output
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "custom_tool_call"]
    assert len({item.id for item in output}) == 4


async def test_text_streams_at_once_and_no_call_is_done_before_it_is_on_disk(rig):
    go_on = asyncio.Event()
    rig.engine.script = [[*rig.ids(f"{calling('read', path='a')}one"), go_on, 2]]
    events = await rig.client().responses.create(model="m", input="hi", tools=[READ], stream=True)
    async with asyncio.timeout(30):
        async for event in events:
            assert not event.type.endswith(".done")
            if event.type == "response.output_text.delta":
                break
    go_on.set()
    assert [event.item.type async for event in events if event.type == "response.output_item.done"] == [
        "message",
        "function_call",
    ]


@both_ways
@pytest.mark.parametrize("reply", ["one two three four", "<think>one two three"], ids=["text", "reasoning"])
async def test_a_reply_cut_short_is_incomplete_and_the_chain_goes_on(rig, stream, reply):
    rig.engine.script = [reply, calling("read", path="a")]
    cut = await respond(rig, "hi", stream, max_output_tokens=2, tools=[READ])
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    await respond(rig, [user("hi"), *sent_back(cut), user("Go on.")], stream, tools=[READ])
    assert_one_exact_chain(rig)


async def test_two_replies_in_a_row_stay_two(rig):
    rig.engine.script = ["One.", "Two."]
    history = [user("hi")]
    for _ in range(2):
        history += sent_back(await respond(rig, history))
    await respond(rig, [*history, user("And?")])
    assert_one_exact_chain(rig)


async def test_reasoning_that_led_to_nothing_is_recorded_as_ignored(rig):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    await respond(rig, [user("hi"), thought])
    call = rig.trace().calls[0]
    assert (call.messages, call.ignored) == ((Message("user", "hi"),), ("input.reasoning",))


@pytest.mark.parametrize(("first", "second"), [("Old rule.", "New rule."), ("Old rule.", None), (None, "New rule.")])
async def test_instructions_are_not_carried_over(rig, first, second):
    earlier = await respond(rig, [{"role": "developer", "content": "Kept."}, user("one")], instructions=first)
    await respond(rig, "two", instructions=second, previous_response_id=earlier.id)
    prompt = rig.prompt_text()
    places = [prompt.index(text) for text in (second or "", "Kept.", "\none", "ok<|im_end|>", "\ntwo")]
    assert places == sorted(places) and "Old rule." not in prompt


async def test_previous_response_id_finds_an_unnamed_episode(rig):
    first = await respond(rig, "one", episode=None)
    await respond(rig, "two", episode=None, previous_response_id=first.id)
    assert_one_exact_chain(rig, first.id.split("_", 2)[2])


@pytest.mark.parametrize("response_id", ["resp_abc", "resp_0abc_e1", "resp_0abc_nobody"])
async def test_an_unknown_previous_response(rig, response_id):
    await respond(rig, "one")
    with pytest.raises(openai.APIStatusError) as error:
        await respond(rig, "two", previous_response_id=response_id)
    assert error.value.status_code in (400, 404) and len(rig.engine.seen) == 1


async def test_a_developer_message_in_mid_history_stays_in_place(rig):
    await respond(rig, [user("one"), assistant("two"), {"role": "developer", "content": "three"}, user("four")])
    assert "two<|im_end|>\n<|im_start|>system\nthree<|im_end|>\n<|im_start|>user\nfour" in rig.prompt_text()


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("text_first", [False, True])
async def test_a_result_stays_next_to_its_call_wherever_the_user_s_text_is(rig, text_first, by_id):
    rig.engine.script = [calling("read", path="a")]
    response = await respond(rig, "hi", tools=[READ])
    history = [] if by_id else [user("hi"), *sent_back(response)]
    turn = [result(response.output[0], "the result"), user("the text")]
    await respond(
        rig,
        history + (turn[::-1] if text_first else turn),
        tools=[READ],
        previous_response_id=response.id if by_id else None,
    )
    assert rig.prompt_text().index("the result") < rig.prompt_text().index("the text")
    assert_one_exact_chain(rig)


@both_ways
async def test_a_malformed_tool_call_is_text_and_is_recorded(rig, stream):
    rig.engine.script = [text := '<tool_call>{"name": "read", oops}</tool_call>']
    response = await respond(rig, "hi", stream, tools=[READ])
    assert ([item.type for item in response.output], response.output_text) == (["message"], text)
    assert rig.trace().calls[0].malformed


async def test_a_count_equals_the_real_call_s_prompt(rig):
    options = {"model": "m", "instructions": "Be brief.", "tools": [READ, PATCH]}
    rig.engine.script = [[*rig.ids("he"), *rig.ids("llo"), 2]]
    responses = rig.client().responses
    for text in ("one", "two"):
        count = await responses.input_tokens.count(input=text, **options)
        options["previous_response_id"] = (await responses.create(input=text, **options)).id
        assert count.input_tokens == len(rig.engine.seen[-1][0].prompt_ids)
    assert len(rig.trace().calls) == 2


async def test_the_context_window(rig):
    await respond(rig, "hi", max_output_tokens=rig.engine.context_window)
    generation = rig.engine.seen[0][0]
    assert generation.max_tokens == rig.engine.context_window - len(generation.prompt_ids)
    for stream, kind in ((False, openai.BadRequestError), (True, openai.APIError)):
        with pytest.raises(kind, match="Your input exceeds the context window of this model") as error:
            await respond(rig, "word " * 5000, stream)
        assert (error.value.code, error.value.param) == ("context_length_exceeded", "input")


async def test_a_streamed_overflow_is_the_event_that_codex_compacts_on(rig):
    last = (await raw_events(rig, input="word " * 5000))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


async def test_an_engine_that_dies_mid_stream_fails_the_response(rig):
    rig.engine.script = [[*rig.ids(f"So {calling('read', path='a')}"), EngineError("it died")]] * 2
    events = await raw_events(rig, input="hi", tools=[READ])
    assert (events[-1]["type"], events[-1]["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert not any(event["type"].endswith(".done") for event in events)
    with pytest.raises(openai.APIError, match="it died"):
        await respond(rig, "hi", stream=True)
    assert samples(rig.trace()) == []


async def test_a_reply_that_the_client_left_is_undelivered_and_not_trained(rig):
    rig.engine.script = [[*rig.ids("one"), asyncio.Event()], "two"]
    async with await rig.client().responses.create(model="m", input="hi", stream=True) as events:
        await anext(events)
    await until(lambda: not rig.engine.running and rig.has_recorded_a_call())
    await respond(rig, "hi", stream=True)
    assert [call.status for call in rig.trace().calls] == ["undelivered", "delivered"]
    del rig.engine.seen[0]
    assert_one_exact_chain(rig)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "arguments": "{}"}]}, "input[0].name"),
        ({"input": [{"type": "function_call_output", "call_id": "1"}]}, "input[0].output"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, "input[0].content[0]"),
        ({"input": [user([{"type": "input_image", "file_id": "f"}])]}, "input[0].content[0]"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [READ, PATCH | {"name": "read"}]}, "tools[1].name"),
        ({"tools": [READ], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_what_cannot_be_served_is_refused_by_name(rig, body, param):
    status, answer = await rig.post("/v1/responses", {"input": "hi"} | body)
    assert (status, answer["error"]["type"], answer["error"]["param"]) == (400, "invalid_request_error", param)
