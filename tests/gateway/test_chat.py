"""Chat Completions, as the openai SDK sees it."""

import asyncio
import json
import re

import openai
import pytest

from openai_checks import assert_one_exact_chain, calling
from rolltap.gateway.engines.base import EngineError, Tokens
from rolltap.traces.samples import samples
from scripted import MODEL, assistant, tool, user

HI = [user("hi")]


async def test_a_token_reaches_the_client_before_the_next_is_sampled(rig):
    go_on = asyncio.Event()
    rig.engine.script = [[*rig.ids("one"), go_on, *rig.ids(" two"), 2]]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    stream = await rig.client().chat.completions.create(model="m", messages=HI, **options)
    assert (await anext(stream)).choices[0].delta.content == "one"
    go_on.set()
    second, end, usage = [chunk async for chunk in stream]
    assert (second.choices[0].delta.content, end.choices[0].finish_reason) == (" two", "stop")
    assert (usage.usage.prompt_tokens, usage.usage.completion_tokens) == (len(rig.engine.seen[0][0].prompt_ids), 3)


async def test_a_character_split_between_tokens_arrives_whole(rig):
    text = "naïve 🦩 終わり"
    assert len(rig.ids("🦩")) > 1
    rig.engine.script = [text]
    assert (await rig.ask(HI, stream=True)).message.content == text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "text"), [("o thr", "one tw"), (["zz", "two", "ne"], "o"), ("threes", "one two three")]
)
async def test_stop_strings(rig, stream, stop, text):
    rig.engine.script = ["one two three"]
    assert (await rig.ask(HI, stop=stop, stream=stream)).message.content == text


async def test_n_choices_share_one_stored_prompt(rig):
    rig.engine.script = ["a", "b", "c"]
    answer = await rig.client().chat.completions.create(model="gpt-5", messages=HI, n=3, seed=7)
    assert [choice.message.content for choice in answer.choices] == ["a", "b", "c"]
    assert (answer.model, answer.usage.completion_tokens) == ("gpt-5", 6)
    calls = rig.trace().calls
    assert [len(call.prompt_ids) for call in calls] == [answer.usage.prompt_tokens, 0, 0]
    assert len({call.sampling.seed for call in calls}) == len(samples(rig.trace())) == 3
    assert (calls[0].model, calls[0].requested_model) == (MODEL, "gpt-5")


@pytest.mark.parametrize("stream", [False, True])
async def test_parallel_tool_calls(rig, stream):
    call = '<tool_call>{"name": "%s", "arguments": {"x": "%s"}}</tool_call>'
    rig.engine.script = ["Both.\n" + call % ("a", "é") + "\n" + call % ("b", "</tool_call>")]
    message = (await rig.ask(HI, tools=[tool("a"), tool("b")], stream=stream)).message
    found = [(c.function.name, json.loads(c.function.arguments)["x"]) for c in message.tool_calls]
    assert (message.content, found) == ("Both.", [("a", "é"), ("b", "</tool_call>")])
    assert [c.id for c in message.tool_calls] == [c.id for c in rig.trace().calls[0].reply.tool_calls]


@pytest.mark.parametrize("text", ['So <tool_call>{"name": "a", oops}</tool_call> then', '<tool_call>{"name": "a"'])
async def test_a_malformed_tool_call_is_text_and_is_recorded(rig, text):
    rig.engine.script = [text]
    choice = await rig.ask(HI, tools=[tool("a")], stream=True)
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")
    assert rig.trace().calls[0].malformed


async def test_what_the_gateway_added_is_recorded_apart(rig):
    await rig.ask([{"role": "developer", "content": "Be brief."}, *HI], tools=[tool("a")])
    call = rig.trace().calls[0]
    assert [m.content for m in call.messages] == ["Be brief.", "hi"]
    assert f"Be brief.\n\n{call.added[0].content}<|im_end|>" in rig.prompt_text()


async def test_fields_with_no_effect_are_recorded(rig):
    messages = [user([{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}])]
    await rig.ask(messages, service_tier="auto", extra_body={"new": 0})
    assert rig.trace().calls[0].ignored == ("messages.content.cache_control", "new", "service_tier")


async def test_the_context_window(rig):
    await rig.ask(HI, max_tokens=rig.engine.context_window)
    generation = rig.engine.seen[0][0]
    assert generation.max_tokens == rig.engine.context_window - len(generation.prompt_ids)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as error:
        await rig.ask([user("word " * 5000)], stream=True)
    assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reply", [[500, EngineError("it died")], [500], [Tokens([500, 501], [-1.0], 0, "length")]])
async def test_an_engine_fault_is_an_error_and_no_sample(rig, reply, stream):
    rig.engine.script = [reply]
    with pytest.raises(openai.APIError):
        await rig.ask(HI, stream=stream)
    assert [call.status for call in rig.trace().calls] == ["failed"]
    assert samples(rig.trace()) == []
    assert (await rig.post("/episodes/e1/end"))[1]["status"] == "error"


@pytest.mark.parametrize(
    ("body", "names"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\x00", "not valid JSON"),
        (b"[" * 5000 + b"]" * 5000, ""),
        (b'{"x":' + b"[" * 150 + b"]" * 150 + b"}", "nested"),
        ([], "object"),
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, "image_url"),
        ({"messages": HI, "temperature": -1}, "temperature"),
        ({"messages": HI, "max_tokens": 0}, "max_tokens"),
        ({"messages": HI, "n": "2"}, "n"),
        ({"messages": HI, "tools": [{"type": "custom"}]}, "tools[0]"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_malformed_request_gets_openai_s_error(rig, body, names):
    data = body if isinstance(body, bytes) else json.dumps(body)
    async with rig.http.post(f"{rig.url}/v1/chat/completions", data=data) as response:
        error = (await response.json())["error"]
    assert (response.status, error["type"]) == (400, "invalid_request_error")
    assert set(error) == {"message", "type", "param", "code"} and names in error["message"]


async def test_half_a_surrogate_pair_is_replaced(rig):
    assert (await rig.post("/e/e1/v1/chat/completions", {"messages": [user("cut \ud83e")]}))[0] == 200
    assert rig.trace().calls[0].messages[0].content == "cut \ufffd"


async def test_models_and_unknown_routes(rig):
    assert [model.id for model in (await rig.client().models.list()).data] == [MODEL]
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        await rig.client().embeddings.create(model="m", input="x")


@pytest.mark.parametrize("template", ["qwen3", "llama3_1"])
@pytest.mark.parametrize(
    "arguments", ['{"a": "\\ud83d"}', "[" * 600 + "]" * 600, "{"], ids=["surrogate", "deep", "cut"]
)
async def test_odd_arguments_in_the_history_still_get_a_reply(rig, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    history = [user("hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "a"}]
    assert (await rig.ask(history)).message.content == "ok"


async def test_a_name_that_the_template_drops_is_recorded_as_ignored(rig):
    await rig.ask([user("hi") | {"name": "tester"}])
    assert rig.trace().calls[0].ignored == ("messages.name",)


@pytest.mark.parametrize("ending", ["", "</think>"])
async def test_a_huge_prompt_is_refused_without_being_encoded(rig, monkeypatch, ending):
    lengths, encode = [], rig.gateway.codec._ids
    monkeypatch.setattr(rig.gateway.codec, "_ids", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(openai.BadRequestError, match=r"maximum context length.* (59|60)\d{4} tokens"):
        await rig.ask([user("word " * 600_000 + ending)])
    assert sum(lengths) < 100_000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
async def test_a_tool_conversation_is_one_chain_with_exact_ids(rig, stream):
    hello = [*rig.ids("he"), *rig.ids("llo"), 2]
    rig.engine.script = ["Both.\n" + calling("a", x="é") + calling("b", x="2"), calling("a", x="3"), hello, "Bye."]
    history, replies = [user("Go.")], []
    for _ in range(4):
        replies.append(reply := (await rig.ask(history, tools=[tool("a"), tool("b")], stream=stream)).message)
        results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in reply.tool_calls or ()]
        history += [reply.to_dict(), *(results or [user("Thanks.")])]
    assert [(r.content or "", len(r.tool_calls or ())) for r in replies] == [
        ("Both.", 2),
        ("", 1),
        ("hello", 0),
        ("Bye.", 0),
    ]
    assert_one_exact_chain(rig)


@pytest.mark.parametrize("order", ["abt", "tab", "bta"])
async def test_results_follow_their_calls_in_order_and_the_user_s_text_comes_after(rig, order):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    turn = {name: {"role": "tool", "tool_call_id": name, "content": f"[{name}]"} for name in "ab"} | {"t": user("[t]")}
    await rig.ask([*HI, {"role": "assistant", "tool_calls": calls}, *map(turn.get, order), assistant("So."), *HI])
    assert re.findall(r"\[(.)\]", rig.prompt_text()) == ["a", "b", "t"]


async def test_a_developer_message_in_mid_history_stays_in_place(rig):
    await rig.ask([user("one"), assistant("two"), {"role": "developer", "content": "three"}, user("four")])
    assert "two<|im_end|>\n<|im_start|>system\nthree<|im_end|>\n<|im_start|>user\nfour" in rig.prompt_text()
