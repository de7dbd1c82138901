"""Stands in for SGLang's server, with any engine behind SGLang's wire format.

It follows SGLang 1.0.1: the routes of srt/entrypoints/http_server.py, the checks and events of
srt/managers/{tokenizer_manager,scheduler}.py, the fields of api/v1/api_types.py, and srt/layers/sampler.py on what a
log-probability means.
"""

import json
import math
from contextlib import aclosing
from pathlib import Path

from aiohttp import web
from msgspec.structs import replace

from rolltap.gateway.engines.base import Generation
from rolltap.traces.types import ADJUSTMENTS

PREFERRED = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
KNOWN = PREFERRED | {"max_new_tokens", "stop_token_ids", "json_schema", "sampling_seed", "watermark"}  # among others
# What `--lora-target-modules all` covers on Qwen3.5, by srt/lora/utils.py and srt/models/qwen3_5.py.
QWEN_LAYERS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "out_proj", "in_proj_qkvz"}
MASK_LIMIT = 4096
MARGIN = 6  # tokens of the window that a prompt may not take


def build(engine, name, tamper=lambda event: event, **flags):
    """Its engine holds one adapter at a time: the latest loaded. `flags` are the server's arguments."""
    adapters = []
    info = {"max_req_input_len": engine.context_window - MARGIN, "sampling_mask_max_tokens": MASK_LIMIT} | flags

    async def health(_):
        return web.Response()

    async def server_info(_):
        return web.json_response({key: value for key, value in info.items() if value is not None})

    async def models(_):
        cards = [{"id": name, "root": name, "parent": None, "max_model_len": engine.context_window}]
        return web.json_response({"data": cards + [{"id": a, "parent": name, "max_model_len": None} for a in adapters]})

    async def load(request):
        body = await request.json()
        config = Path(body["lora_path"], "adapter_config.json")
        layers = json.loads(config.read_text()).get("target_modules", ()) if config.is_file() else ()
        if refused := {layer.rpartition(".")[2] for layer in layers} - QWEN_LAYERS:
            return web.json_response({"success": False, "error_message": f"{refused} is incompatible"}, status=400)
        await engine.load_adapter(Path(body["lora_path"]), 0)
        adapters.append(body["lora_name"])
        return web.json_response({"success": True})

    async def unload(request):
        adapters.remove((await request.json())["lora_name"])
        return web.json_response({"success": True})

    def fault(body, asked):
        """What the tokenizer manager raises before any work."""
        size = len(body["input_ids"])
        if size > info["max_req_input_len"] or size + asked["max_new_tokens"] > engine.context_window:
            return "Requested token count exceeds the model's maximum context length."
        if body["lora_path"] != (adapters[-1] if adapters else None):
            return f"Got LoRA adapter that has never been loaded: {body['lora_path']}"
        if not 0 < asked["top_p"] <= 1 or not (asked["top_k"] == -1 or asked["top_k"] >= 1):
            return "top_p must be in (0, 1], and top_k must be -1 or at least 1"
        if missing := PREFERRED - asked.keys():
            return f"SGLang would take {missing} from --preferred-sampling-params"
        if info.get("enable_watermark") and asked.get("watermark") != {"enabled": False}:
            return "SGLang might sample with a watermark"
        return None

    def abort(body, asked):
        """What the scheduler ends a request with."""
        if body["return_sampling_mask"] and asked["temperature"] and not 1 <= asked["top_k"] <= MASK_LIMIT:
            return f"return_sampling_mask requires top_k=1 for greedy sampling or finite 1 < top_k <= {MASK_LIMIT}"
        if "patternProperties" in (asked["json_schema"] or ""):
            return "Failed to compile json grammar"
        return None

    async def generate(request):
        body = await request.json()
        asked, prompt = body["sampling_params"], body["input_ids"]
        if unknown := asked.keys() - KNOWN:
            return web.json_response({"error": f"unknown field {unknown}"}, status=400)
        ids, logprobs = [], []

        def event(start, end):
            start = start if body["stream"] and info.get("incremental_streaming_output") else 0
            meta = {"finish_reason": end, "prompt_tokens": len(prompt), "completion_tokens": len(ids)}
            if body["return_logprob"]:  # before any cut, as if top_p kept just that much, and top_k and min_p half
                halved = asked["min_p"] or 0 < asked["top_k"] < MASK_LIMIT // 2
                uncut = math.log(asked["top_p"] / (2 if halved else 1)) if asked["temperature"] else 0
                meta["output_token_logprobs"] = [[logprobs[at] + uncut, ids[at], None] for at in range(start, len(ids))]
            if body["return_sampling_mask"]:
                meta["output_token_sampling_mask"] = [[token] for token in ids[start:]]
                meta["output_token_sampling_logprobs"] = logprobs[start:]
            return tamper({"text": "", "output_ids": ids[start:], "meta_info": meta})

        def line(data):
            return f"data: {json.dumps(data)}\n\n".encode()

        if message := fault(body, asked) or abort(body, asked):
            if not body["stream"]:
                return web.json_response({"error": {"message": message}}, status=400)
            error = {"error": {"message": message, "type": "invalid_request_error", "code": 400}}
            aborted = event(0, {"type": "abort", "message": message, "status_code": 400})
            return web.Response(body=line(error if fault(body, asked) else aborted) + b"data: [DONE]\n\n")
        stops, seed = frozenset(asked["stop_token_ids"]), asked["sampling_seed"]
        seed = 42 if seed is None and info.get("enable_deterministic_inference") else seed
        sampling = asked["temperature"], asked["top_p"], seed, asked["json_schema"]
        generation = Generation(prompt, asked["max_new_tokens"], stops, *sampling, stream=body["stream"])
        generation = replace(generation, **{name: asked[name] for name in ADJUSTMENTS})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if body["stream"]:
            await response.prepare(request)
        async with aclosing(engine.generate(generation)) as stream:
            async for tokens in stream:
                start = len(ids)
                ids += tokens.ids
                logprobs += tokens.logprobs
                if ids[-1] in stops or tokens.finish:
                    break
                if body["stream"]:
                    await response.write(line(event(start, None)))
        end = {"type": "stop", "matched": ids[-1]} if ids[-1] in stops else {"type": "length", "length": len(ids)}
        if not body["stream"]:
            return web.json_response(event(0, end))
        await response.write_eof(line(event(start, end)) + b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/server_info", server_info), web.get("/v1/models", models)])
    app.add_routes([web.post("/load_lora_adapter", load), web.post("/unload_lora_adapter", unload)])
    app.add_routes([web.post("/generate", generate)])
    return app, adapters
