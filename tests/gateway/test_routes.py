"""Calls that ask for a route's model: who answers them, and that the policy's training never sees them."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from msgspec.structs import replace

from rolltap.commands.route_flags import parse_routes
from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.engines.remote.connection import Link
from rolltap.gateway.prompts.token_source import SampledSource
from rolltap.gateway.route_engines import open_routes
from rolltap.gateway.routing import RouteModel
from rolltap.gateway.settings import GatewaySettings, RouteSettings
from rolltap.traces.rewards import reward
from rolltap.traces.samples import samples
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling, now
from scripted import MODEL, ScriptedEngine, assistant, running, tool, until, user
from served import served
from stand_ins import StandIn

pytestmark = pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier", "ignore:Accessing the .* attribute")
KEY = "the-routes-own-key"


def add_route(rig, name="customer", **settings):
    """Give the rig a frozen route, and return its engine."""
    engine = ScriptedEngine(rig.gateway.codec.tokenizer)
    source = SampledSource(rig.gateway.codec, engine)
    rig.gateway.routes[name] = RouteModel(name, MODEL, source, RouteSettings(**settings))
    return engine


async def ask_route(rig, messages, episode="e1", model="customer", **options):
    answer = await rig.client(episode).chat.completions.create(model=model, messages=messages, **options)
    return answer.choices[0].message


async def open_episode(rig, **body):
    return (await rig.post("/episodes", body))[1]["episode_id"]


@asynccontextmanager
async def endpoint(status=200):
    """Serve Chat Completions. Gives the base URL, and the key and body of each request."""
    seen = []

    async def complete(request):
        seen.append((request.headers["Authorization"], await request.json()))
        if status != 200:
            return web.json_response({"error": {"message": f"no luck with {KEY}"}}, status=status)
        choice = {"index": 0, "message": assistant("From afar."), "finish_reason": "stop"}
        return web.json_response({"id": "a", "created": 1, "model": "any", "choices": [choice]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with TestServer(app) as server:
        yield str(server.make_url("/v1")), seen


@pytest.mark.parametrize("max_bytes", [2_000_000, 0], ids=["in memory", "read back for each call"])
async def test_the_policy_is_trained_on_the_same_samples_as_without_the_route(codec_for, tmp_path, max_bytes):
    async def play(rig, with_route):
        episode, history = await open_episode(rig, sampling={"temperature": 1, "seed": 5}), []
        for text in ("One.", "Two.", "Three."):
            history.append(user(text))
            if with_route:  # with the very messages that the policy is sent, and the very reply
                await ask_route(rig, history, episode, extra_headers={"X-Stainless-Retry-Count": "1"})
            history.append(assistant((await rig.ask(history, episode)).message.content))
        _, ended = await rig.post(f"/episodes/{episode}/end", {"turns": True})
        return rig.trace(episode), ended

    async with running(codec_for("smollm2"), tmp_path, max_bytes=max_bytes) as rig:
        add_route(rig)
        alone, _ = await play(rig, with_route=False)
        mixed, ended = await play(rig, with_route=True)
    routed, own = mixed.calls[::2], mixed.calls[1::2]
    [sample] = samples(mixed)
    assert [replace(sample, episode_id=alone.episode.episode_id)] == samples(alone)
    assert [call.sampling for call in own] == [call.sampling for call in alone.calls]
    for calls, route, purpose in ((routed, "customer", "side"), (own, None, "task")):
        assert {(call.route, call.purpose, call.status) for call in calls} == {(route, purpose, "delivered")}
        assert [call.parent_id for call in calls] == [None, calls[0].call_id, calls[1].call_id]
        assert [call.new_chain for call in calls] == ["first", None, None]
    assert [turn["call_id"] for turn in ended["turns"]] == [call.call_id for call in own]
    assert (ended["calls"], check(TraceReader(tmp_path)).problems) == (6, [])


async def test_a_route_samples_by_its_own_settings_then_the_callers_and_never_the_runs(rig):
    add_route(rig, "plain")
    add_route(rig, "set", temperature=0, seed=3, max_tokens=9)
    episode = await open_episode(rig, sampling={"temperature": 1.5, "top_p": 0.9, "seed": 1, "max_tokens": 1})
    for model in ("plain", "set"):
        await ask_route(rig, [user("Hi")], episode, model, temperature=0.3, seed=7, max_tokens=20)
    assert [call.sampling for call in rig.trace(episode).calls] == [
        Sampling(temperature=0.3, top_p=1, seed=7, max_tokens=20),
        Sampling(temperature=0, top_p=1, seed=3, max_tokens=9),
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_every_dialect_reaches_a_route(rig, stream):
    add_route(rig).default = "Routed"
    asked = {"model": "customer", "stream": stream}
    gemini = "streamGenerateContent?alt=sse" if stream else "generateContent"
    requests = {
        "v1/chat/completions": asked | {"messages": [user("Hi")]},
        "v1/responses": asked | {"input": "Hi"},
        "v1/completions": asked | {"prompt": "Hi"},
        "v1/messages": asked | {"messages": [user("Hi")], "max_tokens": 9},
        f"v1beta/models/customer:{gemini}": {"contents": [{"parts": [{"text": "Hi"}]}]},
    }
    for path, body in requests.items():
        async with rig.http.post(f"{rig.url}/e/e1/{path}", json=body) as response:
            assert response.status == 200, await response.text()
            await response.read()
    assert [(call.route, call.reply.content) for call in rig.trace().calls] == [("customer", "Routed")] * 5
    assert rig.engine.seen == []


async def test_a_response_of_a_route_can_be_handed_to_the_policy_as_text(rig):
    add_route(rig).default = "Routed"
    responses = rig.client().responses
    first = await responses.create(model="customer", input="Hi")
    await responses.create(model="any", input="Go on", previous_response_id=first.id)
    own = rig.trace().calls[1]
    assert (own.parent_id, [message.content for message in own.messages]) == (None, ["Hi", "Routed", "Go on"])
    [sample] = samples(rig.trace())
    assert sum(sample.loss_mask) == len(own.sampled_ids)


async def test_a_route_gets_no_memory_and_leaves_none(codec_for, tmp_path, memory_file):
    async with running(codec_for("smollm2"), tmp_path / "traces", memory_file=memory_file) as rig:
        add_route(rig)
        await rig.ask([user("My dog is called Biscuit.")], await open_episode(rig, memory="ann"))
        question = [user("What is my dog called? My cat is called Pickle.")]
        await ask_route(rig, question, routed := await open_episode(rig, memory="ann"))
        await rig.ask([user("What are my dog and my cat called?")], await open_episode(rig, memory="ann"))
        assert rig.trace(routed).calls[0].added == ()
        assert "Biscuit" in rig.prompt_text() and "Pickle" not in rig.prompt_text()


@pytest.mark.parametrize("retried", [False, True])
async def test_a_routes_failure_leaves_the_episode_unscored_unless_its_retry_succeeds(rig, retried):
    add_route(rig).script = [[EngineError("it broke")]]
    with pytest.raises(openai.InternalServerError, match="route customer: it broke"):
        await ask_route(rig, [user("Hi")])
    await rig.ask([user("Hi")])  # the policy's answer to the same messages makes nothing good
    if retried:
        await ask_route(rig, [user("Hi")])
    await rig.post("/episodes/e1/end", {"status": "crashed"})
    await rig.post("/episodes/e1/scores", {"value": 0})
    assert reward(rig.trace()) == (0 if retried else None)


async def test_a_timeout_spent_waiting_for_a_route_is_not_the_policys(rig):
    engine = add_route(rig)
    engine.script = [[asyncio.Event()]]
    await rig.ask([user("Hi")])
    waiting = asyncio.create_task(ask_route(rig, [user("Hi")]))
    await until(lambda: engine.running)
    trace = rig.trace()
    await asyncio.sleep(2 * (now() - trace.episode.started_at).total_seconds())
    _, ended = await rig.post("/episodes/e1/end", {"status": "timeout"})
    await asyncio.gather(waiting, return_exceptions=True)
    assert (ended["status"], "route customer kept the agent waiting" in ended["detail"]) == ("error", True)


async def test_an_episode_that_called_only_routes_is_an_error_that_names_them(rig):
    add_route(rig)
    await ask_route(rig, [user("Hi")])
    _, ended = await rig.post("/episodes/e1/end")
    assert (ended["status"], ended["calls"]) == ("error", 1)
    assert ended["detail"].startswith("the agent called only routes (customer), and never the policy")


async def test_a_judge_may_ask_for_a_route(rig):
    add_route(rig).default = "Fair"
    await rig.ask([user("Hi")])
    assert (await ask_route(rig, [user("Grade")], extra_headers={"X-Rolltap-Purpose": "judge"})).content == "Fair"
    assert (rig.trace().calls[1].purpose, rig.trace().calls[1].route) == ("judge", "customer")


async def test_the_list_of_models_has_the_policy_and_then_the_routes(rig):
    add_route(rig).context_window = 99
    listed = (await rig.client().models.list()).data
    assert [(model.id, model.max_model_len) for model in listed] == [(MODEL, 4096), ("customer", 99)]
    async with rig.http.get(f"{rig.url}/v1beta/models") as response:
        assert (await response.json())["models"][1]["name"] == "models/customer"
    async with rig.http.get(f"{rig.url}/v1/models", headers={"anthropic-version": "1"}) as response:
        assert (await response.json())["last_id"] == "customer"


async def test_an_endpoint_gets_its_own_key_and_model_and_no_other_key(tmp_path, monkeypatch):
    monkeypatch.setenv("FAR", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-host")
    async with endpoint() as (url, seen):
        routes = {"keyed": {"url": url, "model": "big", "api_key_env": "FAR", "seed": 4}, "open": {"url": url}}
        async with served(tmp_path, routes=routes) as rig:
            for model in routes:
                assert (await ask_route(rig, [user("Hi")], model=model)).content == "From afar."
            with pytest.raises(openai.PermissionDeniedError, match="a web page"):
                await ask_route(rig, [user("Hi")], model="keyed", extra_headers={"Origin": "http://localhost:3000"})
            calls = rig.trace().calls
    sent = [(key, body["model"], body.get("seed")) for key, body in seen]
    assert sent == [(f"Bearer {KEY}", "big", 4), ("Bearer none", "open", None)]
    assert [(call.route, call.model, call.trainable) for call in calls] == [
        ("keyed", "big", False),
        ("open", "open", False),
    ]


@pytest.mark.parametrize("template", ["qwen3"])
async def test_an_endpoint_streams_a_tool_call(rig, tmp_path):
    rig.engine.script = ['<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>']
    async with served(tmp_path / "front", routes={"any": {"url": f"{rig.url}/e/e1/v1"}}) as front:
        said = (await front.ask([user("Read a")], stream=True, tools=[tool("read", path="string")])).message
        assert (json.loads(said.tool_calls[0].function.arguments), front.trace().calls[0].route) == (
            {"path": "a"},
            "any",
        )


@pytest.mark.parametrize("status", [400, 401, 429, 500])
async def test_an_endpoints_refusal_voids_the_episode_and_shows_no_key(tmp_path, monkeypatch, status):
    monkeypatch.setenv("FAR", KEY)
    async with (
        endpoint(status) as (url, _),
        served(tmp_path, routes={"customer": {"url": url, "api_key_env": "FAR"}}) as rig,
    ):
        await rig.ask([user("Hi")])
        with pytest.raises(openai.APIStatusError, match="route customer") as refused:
            await ask_route(rig, [user("Hi")])
        _, ended = await rig.post("/episodes/e1/end", {"status": "crashed"})
        assert ended["status"] == "error"
        assert KEY not in repr([refused.value.body, rig.trace()])


@pytest.mark.parametrize(("kind", "field", "base"), [("vllm", "model", MODEL), ("sglang", "lora_path", None)])
async def test_on_an_outside_server_a_frozen_route_names_no_adapter(
    codec_for, tmp_path, monkeypatch, kind, field, base
):
    asked_for, request = [], Link.request

    def noting(link, path, body=None):
        if path in ("/v1/completions", "/generate"):
            asked_for.append(body[field])
        return request(link, path, body)

    monkeypatch.setattr(Link, "request", noting)
    (tmp_path / "adapter_config.json").write_text("{}")
    await (server := StandIn(kind, codec_for("smollm2").tokenizer)).start()
    settings = {"model": {"name": MODEL, "adapter": tmp_path}, "routes": {"customer": {}}}
    try:
        async with served(tmp_path, engine={"kind": kind, "url": f"http://127.0.0.1:{server.port}"}, **settings) as rig:
            await rig.post("/weights", {"adapter": str(tmp_path), "version": 1})
            await rig.ask([user("Hi")])
            server.adapters.clear()  # unlike the real servers, a stand-in has one set of weights at a time
            await ask_route(rig, [user("Hi")])
            assert [call.weight_version for call in rig.trace().calls] == [1, 0]
    finally:
        await server.die()
    assert asked_for[0].startswith("rolltap-1-") and asked_for[1] == base


async def test_a_frozen_route_is_refused_where_the_weights_are_not_frozen(rig):
    async def adapters(_):
        return web.json_response([{"id": 0, "path": "trained.gguf", "scale": 1.0}])

    async def same_engine():
        return rig.engine

    app = web.Application()
    app.router.add_get("/lora-adapters", adapters)
    async with TestServer(app) as server, AsyncExitStack() as stack:
        for kind, said in (("llamacpp", "applies the adapter trained.gguf"), ("own.py:open", "policy's own engine")):
            engine = {"kind": kind, "url": str(server.make_url(""))}
            settings = GatewaySettings(model={"name": MODEL}, engine=engine, routes={"customer": {}})
            with pytest.raises(RolltapError, match=f"routes.customer: .*{said}"):
                await open_routes(settings, rig.gateway, same_engine, stack)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["policy"], "rolltap itself asks for the model 'policy'"),
        (["served"], "the served model's name"),
        (["a", "a"], "a is given twice"),
        (["a=http://127.0.0.1:1"], "expected NAME or NAME,KEY=VALUE"),
        (["a,temperature=9"], "routes.a.temperature: "),
        (["a,temprature=1"], "routes.a: unknown key temprature"),
        (["a,api_key_env=NAME"], "routes.a: api_key_env needs a url"),
        (["a,url=http://127.0.0.1:1,api_key_env=sk-123"], "routes.a.api_key_env: expected the name"),
    ],
)
def test_a_mistake_in_a_route_is_named(flags, message):
    with pytest.raises(RolltapError, match=message):
        validated(GatewaySettings, {"model": {"name": "served"}, "routes": parse_routes(flags)}, "")
