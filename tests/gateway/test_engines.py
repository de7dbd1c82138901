"""What the vLLM and SGLang clients both do, against stand-ins for their servers."""

import asyncio
from contextlib import aclosing

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.registry import engine_opener
from rolltap.gateway.settings import EngineSettings, ModelSettings
from rolltap.traces.samples import samples
from scripted import MODEL, assistant, until, user
from stand_ins import behind


@pytest.fixture(params=[("vllm", {}), ("sglang", {}), ("sglang", {"incremental_streaming_output": True})], ids=str)
async def served(request, codec_for, tmp_path):
    async with behind(request.param[0], codec_for("smollm2"), tmp_path, **request.param[1]) as both:
        yield both


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


async def test_ids_go_in_and_out_and_adapters_replace_each_other(served, tmp_path):
    rig, server = served
    history = [user("hi")]
    for version in (1, 2, 3):
        history += [assistant((await rig.ask(history, stream=version == 2)).message.content), user("more")]
        await rig.engine.load_adapter(tmp_path, version)
    [sample], (generation, ids) = samples(rig.trace()), server.backend.seen[-1]
    assert list(sample.input_ids) == generation.prompt_ids + ids
    assert [call.logprobs for call in rig.trace().calls] == [(-0.125, -0.25, -0.375, -0.5)] * 3
    assert [call.weight_version for call in rig.trace().calls] == [0, 1, 2]
    assert [generation.stream for generation, _ in server.backend.seen] == [False, True, False]
    assert len(server.adapters) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_settings_reach_the_server_and_log_probabilities_are_those_after_top_p(served, stream):
    rig, server = served
    choice = await rig.ask([user("hi")], stream=stream, temperature=0.6, top_p=0.5, seed=9, max_tokens=2)
    generation, _ = server.backend.seen[0]
    assert (generation.temperature, generation.top_p, generation.seed, choice.finish_reason) == (0.6, 0.5, 9, "length")
    assert rig.trace().calls[0].logprobs == (-0.125, -0.25)


async def test_adjustments_reach_the_server_and_log_probabilities_are_those_after_them(served):
    rig, server = served
    fields = {"top_k": 5, "min_p": 0.1, "frequency_penalty": 0.5, "presence_penalty": 1.5, "repetition_penalty": 1.1}
    for name, value in fields.items():
        await rig.ask([user("hi")], name, max_tokens=2, extra_body={name: value})
        assert getattr(server.backend.seen[-1][0], name) == value
        assert rig.trace(name).calls[0].logprobs == (-0.125, -0.25)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_schema_is_passed_on_and_one_that_is_rejected_is_the_requests_fault(served, stream):
    rig, server = served
    await rig.ask([user("hi")], stream=stream, **held_to({"type": "integer"}))
    [(generation, _)] = server.backend.seen
    assert "integer" in (generation.schema or generation.grammar)
    with pytest.raises(openai.BadRequestError, match="cannot follow"):
        await rig.ask([user("hi")], stream=stream, **held_to({"patternProperties": {}, "uniqueItems": True}))


async def test_tokens_that_have_arrived_come_as_one_piece(served):
    rig, server = served
    server.backend.script = [[5, more := asyncio.Event(), *range(10, 60), end := asyncio.Event(), 6]]
    async with aclosing(rig.engine.generate(Generation([1], 52, frozenset()))) as stream:
        assert (await anext(stream)).ids == [5]
        more.set()
        await until(lambda: len(server.backend.seen[0][1]) == 51)
        await asyncio.sleep(0.05)
        assert (await anext(stream)).ids == list(range(10, 60))
        end.set()
        assert (await anext(stream)).finish == "length"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_cancelled_call_hangs_up(served, stream):
    rig, server = served
    server.backend.script = [[asyncio.Event()]]
    call = asyncio.ensure_future(anext(rig.engine.generate(Generation([1], 9, frozenset(), stream=stream))))
    await until(lambda: server.backend.running)
    call.cancel()
    await until(lambda: not server.backend.running)


async def test_an_adapter_in_use_stays_until_its_call_ends(served, tmp_path):
    rig, server = served
    await rig.engine.load_adapter(tmp_path, 1)
    server.backend.script = [[5, go := asyncio.Event(), 6]]
    async with aclosing(rig.engine.generate(Generation([1], 2, frozenset()))) as stream:
        await anext(stream)
        await rig.engine.load_adapter(tmp_path, 2)
        go.set()
        assert ((await anext(stream)).weight_version, len(server.adapters)) == (1, 2)
    await rig.engine.load_adapter(tmp_path, 3)
    assert len(server.adapters) == 1


async def test_a_server_that_starts_again_gets_its_adapter_back_unless_it_has_another_model(served, tmp_path):
    rig, server = served
    await rig.engine.load_adapter(tmp_path, 4)
    await server.die()
    assert not await rig.engine.healthy()
    await server.start("other/model")
    assert not await rig.engine.healthy()
    with pytest.raises(openai.InternalServerError, match="serves other/model"):
        await rig.ask([user("hi")], episode="e0")
    await server.die()
    await server.start()
    await rig.ask([user("hi")])
    assert (server.backend.loaded, rig.trace().calls[0].weight_version) == ([tmp_path], 4)
    assert await rig.engine.healthy()


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_server_with_another_model_is_refused(codec_for, tmp_path, kind):
    with pytest.raises(EngineError, match="not other/model"):
        async with behind(kind, codec_for("smollm2"), tmp_path, model="other/model"):
            pass


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("models", [{"data": [{"id": MODEL}]}, {"models": []}, None])
async def test_another_kind_of_server_is_a_plain_error_that_shows_no_key(monkeypatch, kind, models):
    monkeypatch.setenv(f"{kind.upper()}_API_KEY", "open-sesame")

    async def answer(request):
        return web.json_response(models) if models else web.Response(status=401, text=request.headers["Authorization"])

    app = web.Application()
    app.router.add_get("/v1/models", answer)
    async with TestServer(app) as server:
        with pytest.raises(EngineError, match="/v1/models" if models else r"401 .* Bearer \[key\]$"):
            await engine_opener(kind)(EngineSettings(url=str(server.make_url(""))), ModelSettings(name=MODEL), None)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("127.0.0.1:8001", "expected an address"),
        (["http://127.0.0.1:1", "http://"], "expected an address"),
        ("http://127.0.0.1:99999", "out of range"),
        ("http://me:secret@127.0.0.1", "no user"),
        (["http://127.0.0.1:1", "http://127.0.0.1:1/v1/"], "twice"),
    ],
)
def test_a_bad_address_is_refused(url, message):
    with pytest.raises(RolltapError, match=f"url: .*{message}"):
        validated(EngineSettings, {"url": url}, "")
