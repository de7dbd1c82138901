"""vLLM, through the token-id form of its /v1/completions route."""

import os
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import aiohttp
import msgspec
from msgspec import Struct

from rolltap.gateway.engines.base import EngineError, Generation, Tokens
from rolltap.traces.errors import describe


class _LogProbs(Struct):
    token_logprobs: list[float] = []


class _Choice(Struct):
    token_ids: list[int] | None = None
    logprobs: _LogProbs | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _Card(Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Card]


@dataclass(frozen=True)
class _Weights:
    name: str  # what vLLM calls them
    version: int = 0


_FINISH: dict[str | None, Literal["stop", "length"] | None] = {None: None, "stop": "stop", "length": "length"}
_decode = msgspec.json.Decoder(_Chunk).decode


class VllmEngine:
    follows_schemas = False

    def __init__(self, url: str) -> None:
        self.context_window = 0
        self._url = url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("VLLM_API_KEY")
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),  # vLLM drops an idle connection at 5 s
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            read_bufsize=1 << 23,  # the first chunk repeats the prompt's ids on one line
        )
        self._weights = _Weights("")
        self._adapters: list[_Weights] = []
        self._in_flight: Counter[_Weights] = Counter()

    async def connect(self, model: str, context_window: int | None) -> None:
        async with self._request("GET", "/v1/models") as response:
            cards = msgspec.json.decode(await response.read(), type=_Models).data
        served = [card for card in cards if not card.parent]
        card = next((card for card in served if model in (card.id, card.root)), None)
        if card is None:  # ids from one model's tokenizer would be nonsense to another
            names = ", ".join(card.id for card in served)
            raise EngineError(
                f"vLLM at {self._url} serves {names}, not {model}. "
                f"If they are the same model, start it with --served-model-name {model}"
            )
        if not card.max_model_len:
            raise EngineError(f"the server at {self._url} is not vLLM: its /v1/models gives no max_model_len")
        self._weights = _Weights(card.id)
        self.context_window = min(card.max_model_len, context_window or card.max_model_len)

    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        weights, count = self._weights, 0
        self._in_flight[weights] += 1
        try:
            async with self._request("POST", "/v1/completions", _body(generation, weights)) as response:
                async for line in response.content:
                    if not line.startswith(b"data: {"):
                        continue
                    chunk = _decode(line[6:])
                    if chunk.error or any(choice.finish_reason not in _FINISH for choice in chunk.choices):
                        raise EngineError(f"vLLM failed: {chunk.error or chunk.choices[0].finish_reason}")
                    for choice in chunk.choices:
                        ids = choice.token_ids or []
                        count += len(ids)
                        if chunk.usage != _Usage(len(generation.prompt_ids), count):
                            raise EngineError(
                                f"vLLM was sent {len(generation.prompt_ids)} ids and returned {count}, "
                                f"but counted {chunk.usage}"
                            )
                        if choice.finish_reason:
                            await response.read()  # to its end, so that the connection can be used again
                        logprobs = choice.logprobs.token_logprobs if choice.logprobs else []
                        yield Tokens(ids, logprobs, weights.version, _FINISH[choice.finish_reason])
        finally:
            self._in_flight -= Counter([weights])

    async def load_adapter(self, path: Path, version: int) -> None:
        weights = _Weights(f"rolltap-{version}-{secrets.token_hex(4)}", version)
        async with self._request("POST", "/v1/load_lora_adapter", {"lora_name": weights.name, "lora_path": str(path)}):
            self._weights = weights
        for old in [adapter for adapter in self._adapters if not self._in_flight[adapter]]:
            self._adapters.remove(old)
            async with self._request("POST", "/v1/unload_lora_adapter", {"lora_name": old.name}):
                pass
        self._adapters.append(weights)

    async def healthy(self) -> bool:
        try:
            async with self._request("GET", "/health"):
                return True
        except EngineError:
            return False

    async def close(self) -> None:
        await self._http.close()

    @asynccontextmanager
    async def _request(self, method: str, path: str, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(30) if method == "GET" else self._http.timeout
        try:
            async with self._http.request(method, self._url + path, json=body, timeout=timeout) as response:
                if response.status != 200:
                    lacks_lora = response.status == 404 and path == "/v1/load_lora_adapter"
                    hint = " (it needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1)" if lacks_lora else ""
                    raise EngineError(
                        f"vLLM answered {response.status} to {path}{hint}: {(await response.text())[:400]}"
                    )
                yield response
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            raise EngineError(f"vLLM at {self._url} did not answer {path}: {describe(error)}") from error


def _body(generation: Generation, weights: _Weights) -> dict[str, Any]:
    return {
        "model": weights.name,
        "prompt": list(generation.prompt_ids),
        "max_tokens": generation.max_tokens,
        "stop_token_ids": sorted(generation.stop_ids),
        "seed": generation.seed,
        # vLLM fills any of these that is left out from the model's generation config.
        "temperature": generation.temperature,
        "top_p": max(generation.top_p, 1e-9),  # it refuses 0
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "logprobs": 0,
        "return_token_ids": True,
        "cache_salt": weights.name if weights.name.startswith("rolltap-") else None,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
