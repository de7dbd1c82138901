"""The processes that durability.py starts and kills: `engine PORT`, and `serve OPTION...` for a gateway."""

import asyncio
import functools
import json
import os
import random
import signal
import sys
import zlib
from collections.abc import Sequence
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = 2
ROLL_BYTES = 40_000  # some 25 calls, so that a kill often falls in a roll or a merge


def fingerprint(prompt: Sequence[int]) -> float:
    """The log-probability that the engine gives a reply's first token. It shows later what prompt the engine saw."""
    return -(zlib.crc32(repr(list(prompt)).encode()) % 65536) / 4096


def run_engine(port: int) -> None:
    """Random tokens over vLLM's route. After `POST /die`, it kills itself in the middle of its next stream."""
    from aiohttp import web

    doomed = asyncio.Event()

    async def models(_: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": MODEL, "max_model_len": 8192}]})

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def die(_: web.Request) -> web.Response:
        doomed.set()
        return web.Response()

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        ids = [*random.choices(range(1000, 40000), k=23), END_OF_TURN]
        logprobs = [fingerprint(body["prompt"]), *[-0.5] * 23]

        def chunk(start: int, end: int) -> dict[str, Any]:
            choice = {"token_ids": ids[start:end], "logprobs": {"token_logprobs": logprobs[start:end]}}
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": end}
            return {"choices": [choice | {"finish_reason": "stop" if end == len(ids) else None}], "usage": usage}

        if not body["stream"]:
            return web.json_response(chunk(0, len(ids)))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for start in range(0, len(ids), 8):
            await response.write(f"data: {json.dumps(chunk(start, start + 8))}\n\n".encode())
            if doomed.is_set():
                await asyncio.sleep(0.2)  # for the gateway to pass these tokens on
                os.kill(os.getpid(), signal.SIGKILL)
            await asyncio.sleep(0.001)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def serve() -> None:
        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.get("/health", health)])
        app.add_routes([web.post("/v1/completions", complete), web.post("/die", die)])
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await asyncio.Event().wait()

    asyncio.run(serve())


def run_gateway() -> None:
    """The real command, but with small journals."""
    from unittest.mock import patch

    from rolltap.cli import main
    from rolltap.traces.store.writer import TraceWriter

    with patch("rolltap.gateway.episodes.cache.TraceWriter", functools.partial(TraceWriter, roll_bytes=ROLL_BYTES)):
        main()


if __name__ == "__main__":
    if sys.argv[1] == "engine":
        run_engine(int(sys.argv[2]))
    else:
        run_gateway()
