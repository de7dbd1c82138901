"""Hosted models through the real LiteLLM. The provider is a second, scripted gateway, or a mock."""

import asyncio
import json
import os
import sys
from contextlib import aclosing, asynccontextmanager

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from processes import serving
from rolltap.core import errors
from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.base import Outcome
from rolltap.gateway.engines.registry import open_hosted
from rolltap.gateway.settings import EngineSettings, ModelSettings
from rolltap.gateway.types import ContextOverflow, Held, Request, RequestError, Text
from rolltap.traces.rewards import reward
from rolltap.traces.samples import samples
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Image, Message, Sampling, Tool
from scripted import running, tool, until, user

KEY = "a-key-for-tests-0123456789"
pytestmark = pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier", "ignore:Accessing the .* attribute")
HI = Request(messages=(Message("user", "hi"),))


@pytest.fixture(autouse=True)
def provider_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, KEY)


@asynccontextmanager
async def hosted(url, model="openai/any", **settings):
    engine = await open_hosted(EngineSettings(kind="litellm", url=url), ModelSettings(name=model, **settings))
    try:
        yield engine
    finally:
        await engine.close()


@asynccontextmanager
async def mock_provider(status=200, message=None, finish="stop", error=None):
    """Speaks Chat Completions. Gives its URL, and the bodies that it got."""
    bodies = []

    async def complete(request):
        bodies.append(await request.json())
        if error:
            return web.json_response({"error": {"message": error}}, status=status)
        said = {"role": "assistant"} | (message or {"content": "ok"})
        answer = {"id": "a", "created": 1, "model": "any"}
        if bodies[-1].get("stream"):
            answer["choices"] = [{"index": 0, "delta": said, "finish_reason": finish}]
            return web.Response(text=f"data: {json.dumps(answer)}\n\n", content_type="text/event-stream")
        return web.json_response(answer | {"choices": [{"index": 0, "message": said, "finish_reason": finish}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with TestServer(app) as server:
        yield str(server.make_url("/v1")), bodies


async def answer(engine, request=HI, **sampling):
    return [item async for item in engine.answer(request, Sampling(**sampling)) if item != Held()]


@pytest.mark.parametrize("template", ["qwen3"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("model", "path"), [("openai/any", "/v1"), ("anthropic/any", "")])
async def test_a_tool_conversation_is_recorded_and_not_trainable(rig, tmp_path, stream, model, path):
    calls = [f'<tool_call>\n{{"name": "read", "arguments": {{"path": "{name}"}}}}\n</tool_call>' for name in "ab"]
    rig.engine.script = ["<think>\nBoth files.\n</think>\n\nReading." + "\n".join(calls), "Café: done."]
    async with hosted(f"{rig.url}/e/e1{path}", model) as engine, running(None, tmp_path / "hosted", engine) as front:
        history, tools = [user("read a and b")], [tool("read", path="string")]
        said = (await front.ask(history, stream=stream, tools=tools, max_tokens=200)).message
        assert (said.content, said.reasoning_content.strip()) == ("Reading.", "Both files.")
        assert [json.loads(call.function.arguments) for call in said.tool_calls] == [{"path": "a"}, {"path": "b"}]
        history.append(said.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True))
        history += [{"role": "tool", "tool_call_id": call.id, "content": "text"} for call in said.tool_calls]
        assert (await front.ask(history, stream=stream, tools=tools, max_tokens=200)).message.content == "Café: done."
        ours, theirs = front.trace().calls, rig.trace().calls
        assert [call.new_chain for call in ours] == [call.new_chain for call in theirs] == ["first", None]
        assert [call.finish_reason for call in ours] == ["tool_calls", "stop"]
        assert [(call.prompt_tokens, call.completion_tokens) for call in ours] == [
            (call.prompt_length, len(call.sampled_ids)) for call in theirs
        ]
        assert samples(front.trace()) == []


async def test_images_settings_a_schema_and_a_forced_tool_reach_the_provider():
    picture = "data:image/png;base64,AAAA"
    request = Request(
        messages=(Message("user", "before after", images=(Image(picture, 7, "low"),)),),
        tools=(Tool("read"),),
        required_tool="read",
        response_schema='{"type": "integer"}',
        schema_name="count",
        schema_strict=True,
    )
    async with mock_provider() as (url, bodies), hosted(url) as engine:
        assert (await answer(engine, request, temperature=0.0, seed=7, stop=("END",)))[-1].ignored == ()
        assert await engine.count(request) > await engine.count(HI) > 0
    [body] = bodies
    assert body["messages"][0]["content"] == [
        {"type": "text", "text": "before "},
        {"type": "image_url", "image_url": {"url": picture, "detail": "low"}},
        {"type": "text", "text": "after"},
    ]
    assert body["tool_choice"]["function"] == {"name": "read"}
    assert body["response_format"]["json_schema"] == {"name": "count", "schema": {"type": "integer"}, "strict": True}
    assert (body["temperature"], body["seed"], body["stop"], body.get("top_p")) == (0, 7, ["END"], None)


async def test_an_image_address_passes_through_and_is_not_measured():
    async with mock_provider() as (url, bodies), hosted(url) as engine:
        message = Message("user", images=(Image(f"{url}/picture.png", detail="high"),))
        assert (await answer(engine, Request(messages=(message,), stream=True)))[-1].ignored == ("image_url.detail",)
    assert bodies[0]["messages"][0]["content"] == [{"type": "image_url", "image_url": {"url": f"{url}/picture.png"}}]


async def test_effort_adjustments_and_allowed_tools_reach_the_provider(tmp_path):
    fields = {"top_k": 5, "min_p": 0.1, "presence_penalty": 1.5, "repetition_penalty": 1.1, "reasoning_effort": "low"}
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("b")]}}
    async with mock_provider() as (url, bodies), hosted(url) as engine, running(None, tmp_path, engine) as rig:
        await rig.ask([user("hi")], tools=[tool("a"), tool("b")], tool_choice=only, extra_body=fields)
        assert not any(name in fields or name.startswith("tool_choice") for name in rig.trace().calls[0].ignored)
        with pytest.raises(openai.BadRequestError, match="logprobs: a hosted model"):
            await rig.ask([user("hi")], logprobs=True)
    [body] = bodies
    assert {name: body[name] for name in fields} == fields
    assert (body["tools"], body["tool_choice"]) == ([tool("b")], "required")


async def test_a_penalty_that_the_model_lacks_is_refused_and_a_top_k_is_named():
    async with mock_provider() as (url, bodies), hosted(url, "openai/o3") as engine:
        for name in ("presence_penalty", "repetition_penalty"):
            with pytest.raises(RequestError, match=f"cannot sample with {name}"):
                await answer(engine, **{name: 1.5})
        assert (await answer(engine, top_k=64))[-1].ignored == ("top_k",)
    assert ["top_k" in body for body in bodies] == [False]


async def test_a_stream_is_kept_alive_while_a_tool_call_arrives(tmp_path, monkeypatch):
    monkeypatch.setattr("rolltap.gateway.http.model_routes.KEEP_ALIVE_SECONDS", 0)
    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    async with (
        mock_provider(message={"tool_calls": [call]}) as (url, _),
        hosted(url) as engine,
        running(None, tmp_path, engine) as rig,
    ):
        stream = await rig.client().chat.completions.create(model="any", messages=[user("hi")], stream=True)
        calls = [bool(chunk.choices[0].delta.tool_calls) async for chunk in stream]
    assert calls.index(True) >= 2  # after the start, and at least one piece of the call


async def test_what_a_model_does_not_take_is_named_and_its_output_limit_holds():
    async with mock_provider() as (url, bodies), hosted(url, "openai/o3") as engine:
        assert (await answer(engine, temperature=0.5, max_tokens=10**7))[-1].ignored == ("temperature",)
    assert "temperature" not in bodies[0] and bodies[0]["max_completion_tokens"] < 10**6


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_call_that_does_not_parse_is_text(stream):
    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "read", "arguments": '{"path": '}}
    async with mock_provider(message={"tool_calls": [call]}, finish="tool_calls") as (url, _), hosted(url) as engine:
        text, outcome = await answer(engine, Request(messages=HI.messages, stream=stream))
    assert (text, outcome.malformed, outcome.finish) == (Text('read({"path": )'), True, "stop")


@pytest.mark.parametrize(
    ("finish", "message"), [(None, "finish_reason|broke off"), ("content_filter", "content filter")]
)
async def test_a_reply_that_was_cut_off_is_not_taken_as_whole(finish, message):
    async with mock_provider(finish=finish) as (url, _), hosted(url) as engine:
        with pytest.raises(RolltapError, match=message):
            await answer(engine, Request(messages=HI.messages, stream=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("theirs", "ours"), [(400, 400), (401, 503), (403, 503), (404, 503), (429, 429), (500, 503)])
async def test_errors_keep_their_blame_and_show_no_key(tmp_path, caplog, capfd, stream, theirs, ours):
    async with (
        mock_provider(theirs, error=f"no, to {KEY} and to sk-proj-****abcd") as (url, bodies),
        hosted(url) as engine,
        running(None, tmp_path, engine) as front,
    ):
        with pytest.raises(openai.APIStatusError) as raised:
            await front.ask([user("hi")], stream=stream)
        shown = repr((raised.value.body, TraceReader(tmp_path).read(["e1"]), caplog.text, capfd.readouterr()))
    assert (raised.value.status_code, len(bodies)) == (ours, 1)
    assert KEY not in shown and "abcd" not in str(raised.value.body)


@pytest.mark.parametrize(("model", "path"), [("openai/any", "/v1"), ("anthropic/any", "")])
async def test_an_overflow_carries_the_providers_counts(rig, model, path):
    async with hosted(rig.url + path, model) as engine:
        with pytest.raises(ContextOverflow) as raised:
            await answer(engine, Request(messages=(Message("user", "word " * 5000),)))
    assert raised.value.window == rig.engine.context_window and 5000 < raised.value.tokens < 5100


async def test_a_smaller_window_is_kept_without_asking_the_provider():
    async with mock_provider() as (url, bodies), hosted(url, context_window=50) as engine:
        assert isinstance((await answer(engine))[-1], Outcome)
        with pytest.raises(RequestError, match="window of 50"):
            await answer(engine, Request(messages=(Message("user", "word " * 100),)))
    assert len(bodies) == 1


async def test_leaving_a_stream_stops_the_provider(rig):
    rig.engine.script = [[*rig.ids("one two three"), asyncio.Event()]]
    async with hosted(f"{rig.url}/v1") as engine:
        async with aclosing(engine.answer(Request(messages=HI.messages, stream=True), Sampling())) as stream:
            await anext(stream)
            assert rig.engine.running == 1
        await until(lambda: rig.engine.running == 0)


async def test_a_missing_extra_or_provider_is_a_plain_error(monkeypatch):
    with pytest.raises(RolltapError, match="provider/model"):
        await open_hosted(EngineSettings(kind="litellm"), ModelSettings(name="nobody-knows-this"))
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(RolltapError, match=r"pip install '\.\[hosted\]'"):
        await open_hosted(EngineSettings(kind="litellm"), ModelSettings(name="openai/any"))


# Any look-up of a host but loopback is stopped before it happens, and ends the process.
_LOOPBACK_ONLY = """
import os, sys
def watch(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        print("looked up", arguments[0], file=sys.stderr, flush=True)
        os._exit(1)
sys.addaudithook(watch)
from rolltap.cli import main
main()
"""


async def test_the_command_serves_a_hosted_model_and_looks_up_no_other_host(rig, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("LITELLM_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    arguments = "--engine-kind", "litellm", "--model", "openai/gpt-4o", "--engine", f"{rig.url}/v1"
    with serving(*arguments, cwd=tmp_path, program=(sys.executable, "-c", _LOOPBACK_ONLY)) as (process, url):
        async with rig.http.post(f"{url}/v1/chat/completions", json={"model": "m", "messages": [user("hi")]}) as got:
            assert (await got.json())["choices"][0]["message"]["content"] == "ok"
        async with rig.http.post(
            f"{url}/v1/messages/count_tokens", json={"model": "m", "messages": [user("hi")]}
        ) as got:
            assert (await got.json())["input_tokens"] > 0
        assert process.poll() is None


async def test_a_hosted_model_is_scored_on_tasks_and_refused_for_training(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    async with mock_provider(message={"content": "true"}) as (url, bodies):
        options = "smoke", "model.name=openai/any", "engine.kind=litellm", f"engine.url={url}"
        await asyncio.to_thread(cli, "rollout", *options)
        assert "but not train" in (await asyncio.to_thread(cli, "train", *options, ok=False)).stderr
    traces = list(TraceReader(tmp_path / "runs/smoke-rollout/traces"))
    assert {reward(trace) for trace in traces} == {0}
    assert sum(len(trace.calls) for trace in traces) == len(bodies)
