"""The Tinker engine, against a stand-in. tests/trainer/test_real_skyrl.py has the real server."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.base import EngineError, Generation, Tokens, adjustments_of, follows_grammars
from rolltap.gateway.engines.registry import engine_opener
from rolltap.gateway.engines.tinker.weights import RemoteWeights, write_weights
from rolltap.gateway.settings import EngineSettings, ModelSettings
from rolltap.gateway.tokens.model_files import ModelFiles
from rolltap.gateway.types import RequestError
from tinker_stand_in import KEY, Trainer, tinker_stand_in

FILES = ModelFiles("", "", {}, frozenset([2]), context_window=4096)
GENERATION = Generation([3, 4, 5], max_tokens=4, stop_ids=frozenset([2, 9]))


@pytest.fixture
def server():
    with tinker_stand_in("jax", "org/large") as server:
        yield server


async def opened(server, model="org/large"):
    return await engine_opener("tinker")(
        EngineSettings(kind="tinker", url=server.urls), ModelSettings(name=model), FILES
    )


async def sampled(engine, **changes):
    return [tokens async for tokens in engine.generate(replace(GENERATION, **changes))]


async def test_ids_stop_tokens_and_a_seed_that_jax_takes_reach_the_server(server):
    engine = await opened(server)
    assert await sampled(engine, seed=2**55) == [Tokens([7, 2], [-0.5, -0.25], 0, "stop")]
    await sampled(engine, seed=2**54)
    await sampled(engine, temperature=0, top_p=0.5)
    first, second, greedy = (request.parameters for request in server.requests)
    assert (server.requests[0].prompt, first.stop, first.max_tokens, first.temperature) == ([3, 4, 5], [2, 9], 4, 1)
    assert first.seed != second.seed and max(first.seed, second.seed) < 2**31
    assert (greedy.temperature, greedy.seed) == (0, None)
    assert engine.context_window == 100


@pytest.mark.parametrize("setting", ["temperature", "top_p"])
async def test_a_distribution_that_cannot_be_recorded_is_refused_unsent(server, setting):
    engine = await opened(server)
    with pytest.raises(RequestError, match=f"{setting} must be") as refusal:
        await sampled(engine, **{setting: 0.7})
    assert (refusal.value.param, server.requests) == (setting, [])
    assert not (adjustments_of(engine) or follows_grammars(engine) or engine.follows_schemas)


@pytest.mark.parametrize(
    ("ids", "complaint"), [([7], "without the stop token"), ([], "gave 0 ids"), ([7, 7, 7, 7, 2], "gave 5 ids")]
)
async def test_a_reply_that_cannot_be_what_was_sampled_is_the_engines_fault(server, ids, complaint):
    async def reply():
        return SimpleNamespace(tokens=ids, logprobs=[-1.0] * len(ids), stop_reason="stop")

    server.reply = reply
    with pytest.raises(EngineError, match=complaint):
        await sampled(await opened(server))


async def test_an_error_of_the_sdk_names_the_server_and_not_the_key(server):
    async def reply():
        raise ValueError(f"no funds for {KEY}")

    server.reply = reply
    with pytest.raises(EngineError, match=r"SkyRL at http.* failed to sample: ValueError: no funds for \[key\]"):
        await sampled(await opened(server))


async def test_a_call_waits_for_a_slow_server_but_not_for_a_dead_one(server, monkeypatch):
    engine = await opened(server)
    checks = []

    async def healthy():
        checks.append(len(checks) < 10)
        return checks[-1]

    monkeypatch.setattr("rolltap.gateway.engines.tinker.server.CHECK_SECONDS", 0.001)
    monkeypatch.setattr(engine._server, "healthy", healthy)
    server.reply = asyncio.Event().wait  # as the SDK, which retries for hours
    with pytest.raises(EngineError, match="has stopped answering"):
        await sampled(engine)
    assert checks == [True] * 10 + [False] * 6


async def test_health_follows_the_server(server):
    engine = await opened(server)
    assert await engine.healthy()
    server.status = 503
    assert not await engine.healthy()


async def test_a_saved_state_is_sampled_from_a_model_of_its_own_which_is_freed(server, tiny_model, tmp_path):
    server.policy = tiny_model()
    state = (await Trainer(server).save_state("kept").result_async()).path
    server.loaded.clear()  # its run has ended
    write_weights(tmp_path, RemoteWeights("org/large", state))
    engine = await opened(server)
    await engine.load_adapter(tmp_path, 5)
    [tokens] = await sampled(engine)
    [model_id] = server.loaded
    assert tokens.weight_version == 5 and server.requests[0].path.startswith(f"tinker://{model_id}/")
    await engine.close()
    assert not server.loaded


async def test_an_adapter_of_another_kind_or_model_is_refused(server, tmp_path):
    engine = await opened(server)
    (tmp_path / "adapter_config.json").write_text('{"r": 16}')
    with pytest.raises(RolltapError, match="is a local adapter"):
        await engine.load_adapter(tmp_path, 1)
    write_weights(tmp_path, RemoteWeights("org/small", "tinker://a/weights/b"))
    with pytest.raises(RolltapError, match="an adapter for org/small, not for org/large"):
        await engine.load_adapter(tmp_path, 1)
    for other in (EngineSettings(), EngineSettings(kind="vllm", url=server.urls)):
        with pytest.raises(RolltapError, match="on a Tinker server, at tinker://a/weights/b"):
            await engine_opener(other.kind)(other, ModelSettings(name="org/small", adapter=tmp_path), FILES)


async def test_a_wrong_server_or_model_is_refused_at_the_start(server):
    with pytest.raises(RolltapError, match=r"has no org/small\. It has org/large"):
        await opened(server, "org/small")
    server.name = "vLLM"
    with pytest.raises(RolltapError, match="is not the root of a SkyRL server"):
        await opened(server)
    server.status = 502
    with pytest.raises(EngineError, match="answered 502"):
        await opened(server)


async def test_hosted_tinker_needs_a_key_and_no_hidden_address(monkeypatch):
    with tinker_stand_in("hosted", "org/large") as server, monkeypatch.context() as patch:
        patch.delenv("TINKER_API_KEY")
        with pytest.raises(RolltapError, match="needs a key in TINKER_API_KEY"):
            await opened(server)
        patch.setenv("TINKER_BASE_URL", "http://127.0.0.1:1")
        with pytest.raises(RolltapError, match=r"Give that address as engine\.url"):
            await opened(server)
