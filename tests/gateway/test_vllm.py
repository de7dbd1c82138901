"""The vLLM client against a stand-in for its server."""

from contextlib import asynccontextmanager

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import vllm_stand_in
from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.engines.vllm import VllmEngine
from rolltap.traces.samples import samples
from scripted import MODEL, ScriptedEngine, assistant, running, user


@asynccontextmanager
async def behind_vllm(codec, folder, model=MODEL, **options):
    backend = ScriptedEngine(codec.tokenizer, "one two three")

    async def load_adapter(path, version):
        pass

    backend.load_adapter = load_adapter
    app, adapters = vllm_stand_in.build(backend, MODEL, **options)
    async with TestServer(app) as server:
        engine = VllmEngine(str(server.make_url("/v1")))
        try:
            await engine.connect(model, None)
            async with running(codec, folder, engine) as rig:
                yield rig, backend, adapters
        finally:
            await engine.close()


async def test_ids_go_in_and_out_and_adapters_replace_each_other(codec_for, tmp_path):
    async with behind_vllm(codec_for("smollm2"), tmp_path) as (rig, backend, adapters):
        history = [user("hi")]
        for version in (1, 2, 3):
            history += [assistant((await rig.ask(history, stream=version == 2)).message.content), user("more")]
            await rig.engine.load_adapter(tmp_path, version)
        [sample], (generation, ids) = samples(rig.trace()), backend.seen[-1]
        assert list(sample.input_ids) == generation.prompt_ids + ids
        assert sample.logprobs[-4:] == (-0.125, -0.25, -0.375, -0.5)
        assert [call.weight_version for call in rig.trace().calls] == [0, 1, 2]
        assert len(adapters) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": None}, "returned 0"),
        ({"logprobs": {"token_logprobs": []}}, "log-probability"),
        ({"logprobs": {"token_logprobs": [None]}}, "token_logprobs"),
        ({"finish_reason": "abort"}, "abort"),
    ],
)
async def test_a_short_or_aborted_answer_is_an_error(codec_for, tmp_path, change, message):
    def tamper(chunk):
        return chunk | {"choices": [chunk["choices"][0] | change]}

    async with behind_vllm(codec_for("smollm2"), tmp_path, tamper=tamper) as (rig, _, _):
        with pytest.raises(openai.InternalServerError, match=message):
            await rig.ask([user("hi")])
        assert samples(rig.trace()) == []


async def test_a_server_with_another_model_is_refused(codec_for, tmp_path):
    with pytest.raises(EngineError, match="not other/model"):
        async with behind_vllm(codec_for("smollm2"), tmp_path, model="other/model"):
            pass


@pytest.mark.parametrize("models", [{"data": [{"id": MODEL}]}, {"models": []}])
async def test_a_server_that_is_not_vllm_is_a_plain_error(models):
    async def answer(_):
        return web.json_response(models)

    app = web.Application()
    app.router.add_get("/v1/models", answer)
    async with TestServer(app) as server:
        engine = VllmEngine(str(server.make_url("")))
        with pytest.raises(EngineError, match="/v1/models"):
            await engine.connect(MODEL, None)
        await engine.close()
