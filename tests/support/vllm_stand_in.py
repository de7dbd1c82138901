"""Stands in for `vllm serve`, with a real model on the embedded engine behind vLLM's wire format.

It follows vLLM 0.35.0's entrypoints/openai/completion/{protocol,serving}.py and entrypoints/serve/lora/, and for whole
checkpoints entrypoints/serve/dev/rpc/ and entrypoints/rl/online/.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import aclosing
from itertools import pairwise
from pathlib import Path

from aiohttp import web
from llguidance import LLMatcher, grammar_from
from msgspec.structs import replace

from rolltap.gateway.engines.base import Generation
from rolltap.traces.types import ADJUSTMENTS

SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}


def build(engine, name, tamper=lambda chunk: chunk, logprobs_mode="processed_logprobs", dev_mode=False):
    """Its engine holds one adapter at a time: the latest loaded. `dev_mode` adds the routes for whole checkpoints."""
    adapters = []
    state = {"weight_version": "default", "paused": False}

    def error(status, message):
        return web.json_response({"error": {"message": message, "code": status}}, status=status)

    async def health(_):
        return web.Response()

    async def models(_):
        cards = [{"id": name, "root": name, "parent": None, "max_model_len": engine.context_window}]
        return web.json_response({"data": cards + [{"id": a, "parent": name, "max_model_len": None} for a in adapters]})

    async def load(request):
        body = await request.json()
        if body["lora_name"] in adapters:
            return error(400, "already loaded")
        await engine.load_adapter(Path(body["lora_path"]), 0)
        adapters.append(body["lora_name"])
        return web.Response(text="Success")

    async def unload(request):
        adapters.remove((await request.json())["lora_name"])
        return web.Response(text="Success")

    async def pause_or_resume(request):
        state["paused"] = request.path == "/pause"
        return web.json_response({"status": "paused" if state["paused"] else "resumed"})

    async def collective_rpc(request):
        body = await request.json()
        assert body["method"] == "reload_weights" and state["paused"]
        await engine.load_checkpoint(Path(body["kwargs"]["weights_path"]), 0)
        return web.json_response({"results": [None]})

    async def update_weight_version(request):
        state["weight_version"] = (await request.json())["new_version"]
        return web.json_response({"success": True})

    async def weight_info(_):
        return web.json_response({"weight_version": state["weight_version"]})

    async def complete(request):
        body = await request.json()
        if state["paused"]:
            return error(503, "paused")
        if body["model"] != (adapters[-1] if adapters else name):
            return error(404, f"The model `{body['model']}` does not exist.")
        if missing := SAMPLING - body.keys():
            return error(400, f"vLLM would take {missing} from the generation config")
        if body.get("stream_options") and not body["stream"]:
            return error(400, "Stream options can only be defined when `stream=True`.")
        if not 0 < body["top_p"] <= 1:
            return error(400, f"top_p must be in (0, 1], got {body['top_p']}.")
        grammar = (body.get("structured_outputs") or {}).get("grammar")
        if grammar and (fault := LLMatcher.validate_grammar(grammar_from("grammar", grammar))):  # as vLLM's backend
            refused = error(400, f"Grammar error: {fault}")
            # It checks a schema as the work starts, which is after a stream's status has gone out.
            return web.Response(text=f"data: {refused.text}\n\ndata: [DONE]\n\n") if body["stream"] else refused
        prompt, stops = body["prompt"], frozenset(body["stop_token_ids"])
        sampling = body["temperature"], body["top_p"], body["seed"]
        generation = Generation(prompt, body["max_tokens"], stops, *sampling, stream=body["stream"], grammar=grammar)
        generation = replace(generation, **{name: body[name] for name in ADJUSTMENTS})
        ids, logprobs = [], []

        def chunk(start, finish):
            choice = {"index": 0, "text": "", "finish_reason": finish, "stop_reason": None}
            choice["prompt_token_ids"] = None if start else prompt
            choice["token_ids"] = ids[start:] if body["return_token_ids"] else None
            choice["logprobs"] = {"token_logprobs": logprobs[start:]} if body["logprobs"] is not None else None
            counted = not body["stream"] or body["stream_options"]["continuous_usage_stats"]
            return tamper({"choices": [choice]} | ({"usage": usage()} if counted else {}))

        def usage():
            return {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": len(prompt) + len(ids)}

        if body["max_tokens"] == len(prompt) == 1 and body["top_p"] < 1e-6:  # a script's replies are kept for others
            ids.append(prompt[0])
            logprobs.append(0.0 if logprobs_mode == "processed_logprobs" else -2.5)
            return web.json_response(chunk(0, "length"))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if body["stream"]:
            await response.prepare(request)
        async with aclosing(engine.generate(generation)) as stream:
            async for tokens in stream:
                start, finish = len(ids), "stop" if tokens.ids[-1] in stops else tokens.finish
                ids += tokens.ids
                logprobs += tokens.logprobs
                if body["stream"]:
                    await response.write(f"data: {json.dumps(chunk(start, finish))}\n\n".encode())
                if finish:
                    break
        if not body["stream"]:
            return web.json_response(chunk(0, finish))
        await response.write_eof(f"data: {json.dumps({'choices': [], 'usage': usage()})}\n\ndata: [DONE]\n\n".encode())
        return response

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/v1/models", models), web.post("/v1/completions", complete)])
    app.add_routes([web.post("/v1/load_lora_adapter", load), web.post("/v1/unload_lora_adapter", unload)])
    if dev_mode:
        app.add_routes([web.post("/pause", pause_or_resume), web.post("/resume", pause_or_resume)])
        app.add_routes([web.post("/collective_rpc", collective_rpc), web.get("/weight_info", weight_info)])
        app.add_routes([web.post("/update_weight_version", update_weight_version)])
    return app, adapters


def spoil_adapters(engine, layers, factor):
    """Make the engine scale what an adapter does to the layers whose names hold this text. At 0, it ignores them."""
    from safetensors.torch import load_file, save_file

    load_adapter = engine.load_adapter

    async def load_spoiled(path, version):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(path / "adapter_config.json", folder)
            weights = load_file(path / "adapter_model.safetensors")
            weights |= {name: up * factor for name, up in weights.items() if layers in name and "lora_B" in name}
            save_file(weights, Path(folder, "adapter_model.safetensors"))
            await load_adapter(Path(folder), version)

    engine.load_adapter = load_spoiled


def _off_by_one(chunk):
    logprobs = chunk["choices"][0]["logprobs"]
    logprobs["token_logprobs"] = [value - 1 for value in logprobs["token_logprobs"]]
    return chunk


if __name__ == "__main__":
    from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
    from rolltap.gateway.engines.embedded.models import load_model

    _, command, model, *flags = sys.argv
    options = dict(pairwise(flags))
    dev_mode = os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
    assert command == "serve" and ("--enable-lora" in flags) != dev_mode
    assert os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
    assert options["--logprobs-mode"] == "processed_logprobs"
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
    print(f"pid {os.getpid()}", flush=True)
    engine = EmbeddedEngine(load_model(model, "cpu", "float32"), 2048)
    if "--ignore" in flags:
        spoil_adapters(engine, options["--ignore"], factor=0)
    app, _ = build(
        engine, model, _off_by_one if "--wrong-logprobs" in flags else lambda chunk: chunk, dev_mode=dev_mode
    )
    web.run_app(app, host=options["--host"], port=int(options["--port"]), handler_cancellation=True)
