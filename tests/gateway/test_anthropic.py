"""Anthropic Messages, as the anthropic SDK sees it."""

import asyncio
import json

import anthropic
import pytest
from anthropic.lib.streaming._messages import accumulate_event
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
from rolltap.gateway.dialects.anthropic import AnthropicDialect
from rolltap.gateway.dialects.base import Route
from rolltap.gateway.engines.base import EngineError
from rolltap.traces.samples import samples
from rolltap.traces.types import Image, Message, ToolCall
from scripted import MODEL, assistant, running, until, user

HI = [user("hi")]
TOOLS = [{"name": name, "description": f"Does {name}.", "input_schema": SCHEMA} for name in ("read", "stat")]
CACHED = {"cache_control": {"type": "ephemeral"}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
async def sdk(rig):
    async with anthropic.AsyncAnthropic(base_url=f"{rig.url}/e/e1", api_key="none", max_retries=0) as sdk:
        yield sdk


async def ask(sdk, messages, stream=False, **options):
    options = {"model": "claude", "max_tokens": 500, "messages": messages} | options
    if not stream:
        return await sdk.messages.create(**options)
    async with sdk.messages.stream(**options) as events:
        return await events.get_final_message()


def text(words):
    return {"type": "text", "text": words}


def use(call_id, name="read"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {"path": "a"}}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def exchange(**fields):
    body = json.dumps({"max_tokens": 9, "messages": HI} | fields).encode()
    return AnthropicDialect().parse(body, Route("/v1/messages", {}, {}, "served"))


@both_ways
@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_coder"])
async def test_a_tool_conversation_is_one_chain_with_exact_ids(rig, sdk, template, stream):
    tool_conversation(rig, template)
    history, answers = [user("Look around.")], []
    for _ in range(4):
        answers.append(answer := await ask(sdk, history, stream, system="Be brief.", tools=TOOLS))
        results = [result(b.id, f"of {b.input['path']}") for b in answer.content if b.type == "tool_use"]
        history += [assistant(answer.content), user(results or "Thanks.")]

    assert_one_exact_chain(rig, calls=4)
    assert [answer.stop_reason for answer in answers] == ["tool_use", "tool_use", "end_turn", "end_turn"]
    *thoughts, said, first, second = answers[0].content
    assert [(t.thinking, bool(t.signature)) for t in thoughts] == [("Look first.", True)] * (template == "qwen3")
    assert said.text == "Both 🦩 files."
    ids = [call.id for call in rig.trace().calls[0].reply.tool_calls]
    found = [(block.id, block.name, block.input) for block in (first, second)]
    assert found == [(ids[0], "read", {"path": "é.txt"}), (ids[1], "stat", {"path": "b.txt"})]
    assert all(f"of {path}" in rig.prompt_text() for path in ("é.txt", "b.txt", "c.txt"))
    counts = [(len(generation.prompt_ids), len(given)) for generation, given in rig.engine.seen]
    assert [(answer.usage.input_tokens, answer.usage.output_tokens) for answer in answers] == counts


async def test_a_token_reaches_the_client_before_the_next_is_sampled(rig, sdk):
    go_on = asyncio.Event()
    rig.engine.script = [[*rig.ids("one"), go_on, *rig.ids(" two"), 2]]
    stream = await sdk.messages.create(model="m", max_tokens=9, messages=HI, stream=True)
    start, block, first = [await anext(stream) for _ in range(3)]
    assert (block.type, first.delta.text) == ("content_block_start", "one")
    assert start.message.usage.input_tokens == len(rig.engine.seen[0][0].prompt_ids)
    go_on.set()
    rest = [event.type async for event in stream]
    assert rest == ["content_block_delta", "content_block_stop", "message_delta", "message_stop"]


async def test_what_claude_code_sends_is_one_chain(rig, sdk):
    """A billing line that changes, cache marks that move, and fields of the beta API."""
    history = [user([text("<system-reminder>Today.</system-reminder>"), text("hi")])]
    for turn in range(2):
        last = user([*history[-1]["content"][:-1], history[-1]["content"][-1] | CACHED])
        answer = await sdk.beta.messages.create(
            model="claude",
            max_tokens=8000,
            system=[text(f"x-anthropic-billing-header: cch={turn};"), text("You code.") | CACHED, text("Well.")],
            messages=[*history[:-1], last],
            tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
            metadata={"user_id": "u"},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        history += [assistant(answer.content), user([text("more")])]
    assert_one_exact_chain(rig, calls=2)
    assert "You code.\nWell." in rig.prompt_text()
    fields = {"system.cache_control", "messages.content.cache_control", "tools.web_search_20250305", "metadata"}
    assert {*fields, "reasoning_effort", "context_management"} <= set(rig.trace().calls[1].ignored)


async def test_a_system_message_in_mid_history_stays_in_place(rig, sdk):
    await ask(sdk, [*HI, assistant("ok"), user("more"), {"role": "system", "content": [text("Now rhyme.")]}])
    assert "more<|im_end|>\n<|im_start|>system\nNow rhyme.<|im_end|>" in rig.prompt_text()


@pytest.mark.parametrize("template", ["qwen3"])
@pytest.mark.parametrize("turns", [["t12"], ["12t"], ["2t1"], ["t", "2", "1"]], ids="-".join)
async def test_results_come_next_to_their_calls_and_text_after(rig, sdk, turns):
    blocks = {"t": text("Hurry."), "1": result("1", "one"), "2": result("2", [text("two")], is_error=True)}
    await ask(sdk, [*HI, assistant([use("1"), use("2")]), *(user([blocks[b] for b in turn]) for turn in turns)])
    assert rig.prompt_text().endswith(
        "</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\none\n</tool_response>\n"
        "<tool_response>\nError:\ntwo\n</tool_response><|im_end|>\n"
        "<|im_start|>user\nHurry.<|im_end|>\n<|im_start|>assistant\n"
    )


@both_ways
async def test_a_malformed_tool_call_is_text_and_is_recorded(rig, sdk, stream):
    rig.engine.script = [said := 'So <tool_call>{"name": "read", oops}</tool_call>']
    answer = await ask(sdk, HI, stream, tools=TOOLS)
    assert ([block.text for block in answer.content], answer.stop_reason) == ([said], "end_turn")
    assert rig.trace().calls[0].malformed


async def test_a_token_count_equals_the_real_call_s_prompt(rig, sdk):
    rig.engine.script = [call_text("read", "a")]
    history, options = HI, {"system": "Be brief.", "tools": TOOLS}
    for turn in range(2):  # the second holds a reply whose sampled ids are not those that its text would get
        count = await sdk.messages.count_tokens(model="claude", messages=history, **options)
        answer = await ask(sdk, history, **options)
        assert count.input_tokens == len(rig.engine.seen[turn][0].prompt_ids)
        history = [*history, assistant(answer.content), user([result("1", "found")])]
    assert len(rig.trace().calls) == 2


@both_ways
@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"stop_sequences": ["zz", "o thr"]}, ("one tw", "stop_sequence", "o thr")),
        ({"stop_sequences": ["zz"]}, ("one two three", "end_turn", None)),
        ({"max_tokens": 2}, ("one two", "max_tokens", None)),
    ],
)
async def test_why_a_reply_ended(rig, sdk, stream, options, ending):
    rig.engine.script = ["one two three"]
    answer = await ask(sdk, HI, stream, **options)
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == ending


@both_ways
async def test_the_context_window(rig, sdk, stream):
    await ask(sdk, HI, stream, max_tokens=rig.engine.context_window)
    generation = rig.engine.seen[0][0]
    assert generation.max_tokens == rig.engine.context_window - len(generation.prompt_ids)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 5\d{3} tokens > 4096 maximum"):
        await ask(sdk, [user("word " * 5000)], stream)


async def test_a_reply_that_the_client_gave_up_on_is_not_trained(rig, sdk):
    rig.engine.script = [[500, asyncio.Event()]]
    async with await sdk.messages.create(model="m", max_tokens=9, messages=HI, stream=True) as stream:
        await anext(stream)
    await until(lambda: not rig.engine.running and rig.has_recorded_a_call())
    await ask(sdk, HI)
    assert [call.status for call in rig.trace().calls] == ["undelivered", "delivered"]
    [sample] = samples(rig.trace())
    assert 500 not in sample.input_ids


@both_ways
async def test_an_engine_fault_is_an_api_error(rig, sdk, stream):
    rig.engine.script = [[500, EngineError("it died")]]
    with pytest.raises(anthropic.APIStatusError, match="it died") as error:
        await ask(sdk, HI, stream)
    assert error.value.body["error"]["type"] == "api_error"


@pytest.mark.parametrize("template", ["qwen3"])
@pytest.mark.parametrize(
    ("options", "closed"),
    [
        ({}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, False),
        ({"thinking": {"type": "disabled"}}, True),
    ],
)
async def test_thinking_is_the_template_s_option(rig, sdk, options, closed):
    await ask(sdk, HI, **options)
    assert rig.prompt_text().endswith("</think>\n\n") == closed


def test_thinking_that_another_server_wrote():
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}, {"type": "redacted_thinking", "data": "x"}]
    request = exchange(messages=[*HI, assistant([*blocks, text("a")]), assistant([text("b"), use("1")])]).request
    assert request.messages[1:] == (Message("assistant", "ab", "Hm.", (ToolCall("1", "read", '{"path": "a"}'),)),)
    assert request.ignored == ("messages.content.redacted_thinking", "messages.content.signature", "messages.prefill")


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "none"}, ("none", None, ())),
        ({"type": "any"}, ("required", None, ())),
        ({"type": "tool", "name": "stat"}, ("required", "stat", ())),
        (
            {"type": "auto", "disable_parallel_tool_use": True},
            ("auto", None, ("tool_choice.disable_parallel_tool_use",)),
        ),
    ],
)
def test_tool_choice(choice, expected):
    request = exchange(tools=TOOLS, tool_choice=choice).request
    assert (request.tool_choice, request.required_tool, request.ignored) == expected


def test_structured_output_and_sampling():
    output = {"type": "json_schema", "schema": SCHEMA}
    for fields in ({"output_config": {"format": output}}, {"output_format": output}):
        request = exchange(temperature=0.5, top_p=0.25, top_k=3, **fields).request
        assert json.loads(request.response_schema) == SCHEMA
        assert (request.sampling.temperature, request.sampling.top_p, request.sampling.top_k) == (0.5, 0.25, 3)


def test_images_and_documents_keep_their_places():
    linked = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    found = {"type": "search_result", "title": "S", "source": "src", "content": [text("hit")]}
    turn = user([result("1", [PICTURE]), text("ab"), text("c"), linked, document, found])
    shown, said = exchange(messages=[turn]).request.messages
    assert shown == Message("tool", tool_call_id="1", images=(Image("data:image/png;base64,AAAA"),))
    assert said == Message("user", "ab\nc\nT\nD\nS\nsrc\nhit", images=(Image("https://example.com/a.png", 4),))


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "system"}]}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "wizard"),
        ({"messages": [user([use("1")])]}, "tool_use"),
        ({"messages": [*HI, assistant([{"type": "server_tool_use"}])]}, "server_tool_use"),
        ({"messages": [user([PICTURE])]}, "image"),
        ({"messages": [user([{"type": "image", "source": {"type": "file", "file_id": "f"}}])]}, "'file'"),
        ({"messages": [user([PICTURE | {"type": "document"}])]}, "document"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"thread": {"type": "continue", "previous_message_id": "m"}}, "thread"),
        ({"temperature": 1.5}, "temperature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_is_refused_is_named(rig, fields, names):
    status, body = await rig.post("/v1/messages", {"max_tokens": 9, "messages": HI} | fields)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert names in body["error"]["message"]


async def test_models_and_unknown_routes(sdk):
    [model] = [model async for model in sdk.models.list()]
    assert (model.id, model.type, model.max_input_tokens) == (MODEL, "model", 4096)
    assert (await sdk.models.retrieve("claude")).display_name == MODEL
    with pytest.raises(anthropic.NotFoundError) as error:
        await sdk.messages.batches.list()
    assert error.value.body["error"]["type"] == "not_found_error"


async def test_an_episode_s_key_names_the_episode(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path, admin_key="admin") as rig:
        _, episode = await rig.post("/episodes", {}, key="admin")
        async with anthropic.AsyncAnthropic(base_url=rig.url, api_key=episode["api_key"], max_retries=0) as sdk:
            await ask(sdk, HI)
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                await ask(sdk.with_options(api_key="wrong"), HI)
        assert len(rig.trace(episode["episode_id"]).calls) == 1


_FULL = {
    "model": "m",
    "max_tokens": 9,
    "system": [text("s")],
    "messages": [
        user([PICTURE, {"type": "document", "title": "t", "source": {"type": "content", "content": [text("d")]}}]),
        assistant([{"type": "thinking", "thinking": "t", "signature": "s"}, text("a"), use("1"), use("2")]),
        user([result("2", [text("r"), {"type": "tool_reference", "tool_name": "n"}]), result("1", "r", is_error=True)]),
        {"role": "system", "content": "s"},
    ],
    "tools": [TOOLS[0], {"type": "web_search_20250305", "name": "w"}],
    "tool_choice": {"type": "tool", "name": "read"},
    "thinking": {"type": "enabled"},
    "output_config": {"format": {"type": "json_schema", "schema": {}}},
    "stop_sequences": ["x"],
}


@settings(max_examples=600)
@given(damaged(_FULL))
def test_any_body_parses_or_is_refused(body):
    assert_parsed_or_refused(exchange, body)


@given(replies())
def test_a_stream_adds_up_to_the_whole_reply(events):
    writer, rebuilt, buffers = exchange(), None, {}
    chunks = [writer.event(event) for event in events]
    assert not any(b"event: message_" in chunk for chunk in chunks[1:-1])
    for lines in b"".join(chunks).removesuffix(b"\n\n").split(b"\n\n"):
        name, data = lines.splitlines()
        event = json.loads(data.removeprefix(b"data: "))
        assert name.decode() == f"event: {event['type']}"
        rebuilt = accumulate_event(event=event, current_snapshot=rebuilt, json_bufs=buffers)
    streamed, whole = rebuilt.to_dict(exclude_none=True), json.loads(exchange().whole(events[-1]))

    def sent_back(message):
        return exchange(messages=[assistant(message.pop("content"))]).request.messages

    assert sent_back(streamed) == sent_back(whole)
    assert streamed == {key: value for key, value in whole.items() if value is not None}
