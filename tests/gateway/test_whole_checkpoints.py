"""Publishing a whole checkpoint, in place of an adapter."""

import asyncio

import openai
import pytest
import torch

from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.models import load_model
from scripted import MODEL, user
from served import served
from stand_ins import StandIn, behind


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/config.json").write_text("{}")
    return tmp_path / "checkpoint"


async def publish(rig, checkpoint):
    return await rig.post("/weights", {"adapter": str(checkpoint), "version": 1})


async def greedy(engine):
    generation = Generation(list(range(3, 20)), max_tokens=4, stop_ids=frozenset(), temperature=0)
    return [(*tokens.logprobs, tokens.weight_version) async for tokens in engine.generate(generation)]


async def test_the_embedded_engine_samples_from_a_checkpoint_and_refuses_another_models(tiny_model, tmp_path):
    tiny_model().save_pretrained(tmp_path / "start")
    tiny_model(initializer_range=0.2).save_pretrained(tmp_path / "trained")
    tiny_model(num_hidden_layers=3).save_pretrained(tmp_path / "other")
    engine, fresh = (
        EmbeddedEngine(load_model(str(tmp_path / name), "cpu", "auto"), 64) for name in ("start", "trained")
    )
    before = await greedy(engine)  # which fills the cache

    await engine.load_checkpoint(tmp_path / "trained", 7)
    with pytest.raises(EngineError, match="checkpoint of another model"):
        await engine.load_checkpoint(tmp_path / "other", 8)
    expected = [(logprob, 7.0) for logprob, _ in await greedy(fresh)]
    torch.testing.assert_close(torch.tensor(await greedy(engine)), torch.tensor(expected))
    assert before[0][0] != pytest.approx(expected[0][0])


async def test_vllm_takes_a_checkpoint_between_the_calls_in_flight_and_those_that_wait(codec_for, tmp_path, checkpoint):
    async with behind("vllm", codec_for("smollm2"), tmp_path / "traces", dev_mode=True) as (rig, server):
        held = asyncio.Event()
        server.backend.script = [[100, held, 2]]
        old = asyncio.create_task(rig.ask([user("hi")], "old"))
        while not server.backend.running:
            await asyncio.sleep(0.01)
        loading = asyncio.create_task(rig.gateway.engine.load_checkpoint(checkpoint, 1))
        new = asyncio.create_task(rig.ask([user("hi")], "new"))
        await asyncio.wait([loading, new], timeout=0.2)
        assert not server.backend.loaded and len(server.backend.seen) == 1
        held.set()
        await asyncio.gather(old, loading, new)
        assert server.backend.loaded == [checkpoint]
        assert [rig.trace(name).calls[0].weight_version for name in ("old", "new")] == [0, 1]


async def test_a_restarted_vllm_answers_nothing_until_it_has_the_checkpoint_again(codec_for, tmp_path, checkpoint):
    async with behind("vllm", codec_for("smollm2"), tmp_path / "traces", dev_mode=True) as (rig, server):
        await publish(rig, checkpoint)
        await server.die()
        await server.start()
        with pytest.raises(openai.APIError, match="no longer holds the checkpoint"):
            await rig.ask([user("hi")], "failed")
        assert not server.backend.seen
        await rig.ask([user("hi")])
        assert server.backend.loaded == [checkpoint]


async def test_every_server_of_a_pool_takes_it_and_none_then_passes_for_the_model(codec_for, tmp_path, checkpoint):
    async with behind("vllm", codec_for("smollm2"), tmp_path / "traces", count=2, dev_mode=True) as (rig, *servers):
        await publish(rig, checkpoint)
        assert [server.backend.loaded for server in servers] == [[checkpoint]] * 2
        engine = {"kind": "vllm", "url": f"http://127.0.0.1:{servers[0].port}"}
        async with served(tmp_path, engine=engine, model={"name": MODEL}) as later:
            with pytest.raises(openai.APIError, match="holds a checkpoint of full fine-tuning"):
                await later.ask([user("hi")])


@pytest.mark.parametrize(
    ("kind", "routes", "message"),
    [
        ("vllm", {}, "VLLM_SERVER_DEV_MODE=1"),
        ("vllm", {"customer": {}}, "would replace the untrained weights"),
        ("sglang", {}, "cannot load a whole checkpoint"),
    ],
)
async def test_a_server_that_cannot_take_a_checkpoint_says_why(codec_for, tmp_path, checkpoint, kind, routes, message):
    server = StandIn(kind, codec_for("smollm2").tokenizer)
    await server.start()
    engine = {"kind": kind, "url": f"http://127.0.0.1:{server.port}"}
    try:
        async with served(tmp_path, engine=engine, model={"name": MODEL}, routes=routes) as rig:
            status, body = await publish(rig, checkpoint)
            assert status >= 400 and message in body["error"]["message"]
            await rig.ask([user("hi")])
            assert rig.trace().calls[0].weight_version == 0
    finally:
        await server.die()
