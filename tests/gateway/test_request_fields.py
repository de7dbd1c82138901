"""A field that changes the answer is honoured or refused, in each dialect, as its SDK sees it."""

import asyncio
import json
from itertools import count
from types import SimpleNamespace

import anthropic
import openai
import pytest
from google import genai
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from tokenizers import Tokenizer, decoders, models

from exchanges import SCHEMA, call_text
from rolltap.gateway.dialects.base import Route
from rolltap.gateway.dialects.registry import DIALECTS
from rolltap.gateway.logprobs import sampled_tokens
from rolltap.gateway.types import RequestError
from rolltap.traces.types import Call
from scripted import tool, user

HI = [user("hi")]
REPLY = "Café 🦩 here"
SAMPLED = f"{REPLY}<|im_end|>".encode()
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
GEMINI = "/v1beta/models/any:generateContent"
BODIES = {
    CHAT: {"messages": HI, "tools": [tool("a"), tool("b")]},
    COMPLETIONS: {"prompt": "hi"},
    RESPONSES: {"input": "hi", "tools": [{"type": "function", "name": name} for name in "ab"]},
    MESSAGES: {"messages": HI, "max_tokens": 9, "tools": [{"type": "web_search_20250305", "name": "web_search"}]},
    GEMINI: {"contents": [{"parts": [{"text": "hi"}]}]},
}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on Completions
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
async def claude(rig):
    async with anthropic.AsyncAnthropic(base_url=f"{rig.url}/e/e1", api_key="none", max_retries=0) as sdk:
        yield sdk.messages


@pytest.fixture
async def gemini(rig):
    async with genai.Client(vertexai=False, api_key="none", http_options={"base_url": f"{rig.url}/e/e1"}).aio as sdk:
        yield sdk


def parsed(path, **fields):
    template = path.replace("any", "{model:.+}")
    [dialect] = [dialect for dialect in DIALECTS if template in dialect.paths]
    return dialect.parse(json.dumps(BODIES[path] | fields).encode(), Route(path, {}, {}, "any")).request


def assert_recorded(rig, tokens, choice=0):
    assert b"".join(bytes(token.bytes) for token in tokens) == SAMPLED
    assert tuple(token.logprob for token in tokens) == rig.trace().calls[choice].logprobs


@both_ways
async def test_chat_log_probabilities(rig, stream):
    rig.engine.script = [REPLY, ""]
    assert_recorded(rig, (await rig.ask(HI, stream=stream, logprobs=True, top_logprobs=0)).logprobs.content)
    empty = await rig.ask(HI, "e2", stream=stream, logprobs=True)
    assert [token.token for token in empty.logprobs.content] == ["<|im_end|>"]
    assert (await rig.ask(HI, "e3", stream=stream, logprobs=False)).logprobs is None


async def test_each_choice_has_its_own_log_probabilities(rig):
    rig.engine.script = ["one", REPLY]
    _, body = await rig.post(f"/e/e1{CHAT}", {"messages": HI, "n": 2, "logprobs": True})
    first, second = ChatCompletion.model_validate(body).choices
    assert first.logprobs.content[0].token == "one"
    assert_recorded(rig, second.logprobs.content, choice=1)


@both_ways
async def test_completions_log_probabilities(rig, stream):
    rig.engine.script = [REPLY]
    answer = await rig.client().completions.create(model="any", prompt="hi", logprobs=0, stream=stream)
    last = [chunk async for chunk in answer][-1] if stream else answer
    logprobs = Completion.model_validate(last.to_dict()).choices[0].logprobs
    assert tuple(logprobs.token_logprobs) == rig.trace().calls[0].logprobs
    assert logprobs.text_offset[logprobs.tokens.index(" here")] == REPLY.index(" here")


@both_ways
async def test_responses_log_probabilities(rig, stream):
    rig.engine.script = [REPLY]
    asked = {"model": "any", "input": "hi", "include": ["message.output_text.logprobs"]}
    answer = await rig.client().responses.create(**asked, stream=stream)
    if stream:
        events = [TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()) async for event in answer]
        [done] = [event for event in events if event.type == "response.output_text.done"]
        assert_recorded(rig, done.logprobs)
        answer = events[-1].response
    assert_recorded(rig, Response.model_validate(answer.to_dict()).output[0].content[0].logprobs)
    assert rig.trace().calls[0].ignored == ()


@both_ways
async def test_gemini_log_probabilities(rig, gemini, stream):
    asked = {"model": "any", "contents": "hi", "config": {"response_logprobs": True}}
    if stream:
        answer = [chunk async for chunk in await gemini.models.generate_content_stream(**asked)][-1]
    else:
        answer = await gemini.models.generate_content(**asked)
    [candidate], [call] = answer.candidates, rig.trace().calls
    chosen = [(c.token, c.token_id, c.log_probability) for c in candidate.logprobs_result.chosen_candidates]
    assert chosen == list(zip(["ok", "<|im_end|>"], call.sampled_ids, call.logprobs, strict=True))
    assert candidate.avg_logprobs == sum(call.logprobs) / 2


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    tokenizer = Tokenizer(models.BPE({"a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    call = Call(call_id="c", episode_id="e", sampled_ids=(1, 2, 3), logprobs=(-1, -2, -3))
    assert [token.utf8 for token in sampled_tokens(call, tokenizer)] == [b" b", b"\xc3", b"\xa9"]


async def test_each_sdk_s_effort_and_adjustments_arrive(rig, claude, gemini):
    await rig.ask(HI, reasoning_effort="low", presence_penalty=1.5, extra_body={"min_p": 0.1})
    await rig.client().responses.create(model="any", input="hi", reasoning={"effort": "low"}, extra_body={"top_k": 7})
    await claude.create(
        model="any", messages=HI, max_tokens=9, output_config={"effort": "low"}, extra_body={"top_k": 3}
    )
    config = {"thinking_config": {"thinking_level": "LOW"}, "top_k": 64, "frequency_penalty": 0.5}
    await gemini.models.generate_content(model="any", contents="hi", config=config)
    calls = rig.trace().calls
    expected = [{"min_p": 0.1, "presence_penalty": 1.5}, {"top_k": 7}, {"top_k": 3}]
    expected.append({"top_k": 64, "frequency_penalty": 0.5})
    assert [call.sampling.adjustments for call in calls] == expected
    for fields, (generation, _) in zip(expected, rig.engine.seen, strict=True):
        assert {name: getattr(generation, name) for name in fields} == fields
    assert all("reasoning_effort" in call.ignored for call in calls)  # this template has no such option


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"reasoning_effort": "xhigh"}),
        (CHAT, {"reasoning_effort": "none", "chat_template_kwargs": {"reasoning_effort": "xhigh"}}),
        (RESPONSES, {"reasoning": {"effort": "xhigh"}}),
        (MESSAGES, {"output_config": {"effort": "xhigh"}}),
        (MESSAGES, {"messages": [*HI, {"role": "system", "output_config": {"effort": "xhigh"}}]}),
        (GEMINI, {"generationConfig": {"thinkingConfig": {"thinkingLevel": "XHIGH"}}}),
    ],
)
def test_effort_is_a_template_option(path, fields):
    assert json.loads(parsed(path, **fields).template_options)["reasoning_effort"] == "xhigh"


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(mode):
    chat = {"allowed_tools": {"mode": mode, "tools": [{"type": "function", "function": {"name": "b"}}]}}
    responses = {"mode": mode, "tools": [{"type": "function", "name": "b"}]}
    for path, choice in ((CHAT, chat), (RESPONSES, responses)):
        request = parsed(path, tool_choice={"type": "allowed_tools"} | choice)
        assert (request.tool_choice, request.allowed_tools, len(request.tools)) == (mode, ("b",), 2)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"top_logprobs": 2}),
        (CHAT, {"logit_bias": {"5": -100}}),
        (CHAT, {"functions": [{"name": "a"}]}),
        (CHAT, {"modalities": ["text", "audio"]}),
        (CHAT, {"min_tokens": 5}),
        (CHAT, {"add_generation_prompt": False}),
        (CHAT, {"repetition_penalty": 1e-300}),
        (CHAT, {"reasoning_effort": "huge"}),
        (CHAT, {"tool_choice": {"type": "custom", "custom": {"name": "a"}}}),
        (CHAT, {"tool_choice": "required", "tools": []}),
        (COMPLETIONS, {"logprobs": 1}),
        (COMPLETIONS, {"best_of": 2}),
        (RESPONSES, {"top_logprobs": 1}),
        (RESPONSES, {"tool_choice": {"type": "web_search_preview"}}),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "c"}]}}),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": []}}),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "web_search"}}),
        (MESSAGES, {"tool_choice": {"type": "any"}}),
        (GEMINI, {"generationConfig": {"logprobs": 2}}),
        (GEMINI, {"generationConfig": {"responseModalities": ["AUDIO"]}}),
        (GEMINI, {"generationConfig": {"responseMimeType": "text/x.enum"}}),
        (GEMINI, {"generationConfig": {"thinkingConfig": {"thinkingLevel": "HUGE"}}}),
        (GEMINI, {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}),
        (GEMINI, {"toolConfig": {"functionCallingConfig": {"allowedFunctionNames": ["c"]}}}),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(path, fields):
    with pytest.raises(RequestError, match=next(iter(fields))) as refusal:
        parsed(path, **fields)
    assert refusal.value.status == 400


async def test_an_engine_that_declares_no_adjustments_takes_only_neutral_values(rig):
    rig.engine.adjustments = ()
    neutral = {"top_k": -1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
    neutral |= {"logit_bias": {"5": 0}, "best_of": 1, "modalities": ["text"], "stop_token_ids": [], "ignore_eos": False}
    await rig.ask(HI, extra_body=neutral)
    with pytest.raises(openai.BadRequestError, match="cannot sample with top_k"):
        await rig.ask(HI, extra_body={"top_k": 5})
    assert [call.sampling.adjustments for call in rig.trace().calls] == [{}]


async def test_a_run_s_sampling_overrides_the_agent_s_adjustments(rig):
    _, opened = await rig.post("/episodes", {"sampling": {"temperature": 1, "top_p": 1}})
    await rig.ask(HI, opened["episode_id"], presence_penalty=1.5, extra_body={"top_k": 20})
    [call], [(generation, _)] = rig.trace(opened["episode_id"]).calls, rig.engine.seen
    assert not (generation.truncates or generation.penalises or call.sampling.adjustments)
    assert call.requested_sampling.adjustments == {"top_k": 20, "presence_penalty": 1.5}


@both_ways
async def test_anthropic_tells_the_window_from_the_request_s_limit(rig, claude, stream):
    async def reason(max_tokens):
        asked = {"model": "any", "messages": HI, "max_tokens": max_tokens}
        if not stream:
            return (await claude.create(**asked)).stop_reason
        async with claude.stream(**asked) as events:
            return (await events.get_final_message()).stop_reason

    rig.engine.default = "one two three four five"
    rig.engine.context_window = (await claude.count_tokens(model="any", messages=HI)).input_tokens + 3
    assert [await reason(limit) for limit in (2, 3, 4)] == ["max_tokens", "max_tokens", "model_context_window_exceeded"]


@pytest.fixture
def slow_call(rig, monkeypatch):
    """Scripts a tool call, on a clock that gives each token 3 seconds. Gives the event that lets it end."""
    monkeypatch.setattr("rolltap.gateway.http.model_routes.time", SimpleNamespace(monotonic=count(step=3).__next__))
    ids = rig.ids(call_text("read", "a.txt"))
    rig.engine.script = [[*ids[:-3], go_on := asyncio.Event(), *ids[-3:], min(rig.gateway.codec.stop_ids)]]
    return go_on


async def kept_alive(events, is_keep_alive, go_on):
    """Read a stream whose reply cannot end before two keep-alives. They must come far less often than its tokens."""
    seen = 0
    async with asyncio.timeout(10):
        async for event in events:
            seen += bool(is_keep_alive(event))
            if seen == 2:
                go_on.set()
    assert seen < 12


async def test_a_held_chat_stream_gets_empty_deltas(rig, slow_call):
    async with rig.client().chat.completions.stream(
        model="any", messages=HI, extra_body={"tools": [tool("read", path="string")]}
    ) as events:
        await kept_alive(events, lambda event: event.type == "chunk", slow_call)
        message = (await events.get_final_completion()).choices[0].message
    assert not message.content and [call.function.name for call in message.tool_calls] == ["read"]


async def test_a_held_completions_stream_gets_empty_texts(rig, slow_call):
    stop = call_text("read", "a.txt") + "!"
    events = await rig.client().completions.create(model="any", prompt="hi", stop=stop, max_tokens=99, stream=True)
    await kept_alive(events, lambda event: not event.choices[0].text, slow_call)
    assert rig.trace().calls[0].status == "delivered"


async def test_a_held_responses_stream_says_that_it_is_in_progress(rig, slow_call):
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    async with rig.client().responses.stream(model="any", input="hi", tools=tools) as events:
        await kept_alive(events, lambda e: e.type == "response.in_progress" and e.sequence_number > 1, slow_call)
        assert [item.name for item in (await events.get_final_response()).output] == ["read"]


async def test_a_held_anthropic_stream_gets_pings(claude, slow_call):
    asked = {"model": "any", "messages": HI, "max_tokens": 99, "tools": [{"name": "read", "input_schema": SCHEMA}]}
    async with claude.with_streaming_response.create(**asked, stream=True) as response:
        await kept_alive(response.iter_lines(), lambda line: line == "event: ping", slow_call)


@pytest.mark.parametrize("template", ["qwen3"])
async def test_a_gemini_stream_with_hidden_thoughts_gets_empty_texts(rig, gemini, slow_call):
    thought, answer = rig.ids("<think>" + "Hm. " * 9), rig.ids("</think>Yes.")
    rig.engine.script = [[*thought, slow_call, *answer, min(rig.gateway.codec.stop_ids)], "Bye."]
    chat = gemini.chats.create(model="any")
    await kept_alive(await chat.send_message_stream("hi"), lambda chunk: chunk.text == "", slow_call)
    await chat.send_message("more")
    assert [call.new_chain for call in rig.trace().calls] == ["first", None]
