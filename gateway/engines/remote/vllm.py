"""vLLM, through the token-id form of its /v1/completions route."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.remote.base import (
    MIN_TOP_P,
    NAME_PREFIX,
    Adapter,
    OutsideEngine,
    Piece,
    Served,
    check_counts,
)
from rolltap.gateway.engines.remote.connection import Fault, Link, Rejected
from rolltap.gateway.engines.remote.json_ids import PromptCache
from rolltap.gateway.engines.remote.model_list import find_model
from rolltap.gateway.engines.remote.stream import read_reply
from rolltap.traces.types import ADJUSTMENTS


# Only the fields in use are declared, so the decoder steps over the rest.
class _LogProbs(Struct, gc=False):
    token_logprobs: list[float]


class _Choice(Struct, gc=False):
    token_ids: list[int] | None = None
    logprobs: _LogProbs | None = None
    finish_reason: str | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(Struct, gc=False):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    error: Fault | None = None


class _WeightInfo(Struct):
    weight_version: str | None = None


_ECHO = b'"prompt_token_ids":['  # no JSON string holds this: its quotes would be escaped
_PROBE_PROMPTS = ([100], [101], [102], [103])  # several, since a tie for the likeliest token may keep both
_decode = msgspec.json.Decoder(_Chunk).decode


def _without_echo(event: bytes) -> bytes:
    """Cut out the prompt's ids, which the first event repeats. That is far cheaper than parsing past them."""
    start = event.find(_ECHO)
    end = event.find(b"]", start)
    return event if start < 0 or end < 0 else event[: start + len(_ECHO)] + event[end:]


class VllmReader:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._count = 0

    def read(self, events: list[bytes]) -> Piece:
        ids: list[int] = []
        logprobs: list[float] = []
        usage = reason = None
        if not self._count:
            events = [_without_echo(events[0]), *events[1:]]
        for chunk in map(_decode, events):
            if chunk.error:
                raise chunk.error.error("vLLM")
            for choice in chunk.choices:
                ids += choice.token_ids or ()
                if choice.logprobs:
                    logprobs += choice.logprobs.token_logprobs
                usage = chunk.usage
                reason = choice.finish_reason
                if usage is None:
                    raise EngineError("vLLM did not count a reply's tokens")
            if reason or len(ids) != len(logprobs):  # a later chunk must not make up for this one
                break
        self._count += len(ids)
        if usage:  # it runs on from the reply's start, so the last one covers all
            check_counts("vLLM", self._generation, self._count, usage.prompt_tokens, usage.completion_tokens)
        match reason:
            case None | "stop" | "length":
                return ids, logprobs, reason
        raise EngineError(f"vLLM ended a reply with {reason!r}")


def _reshapes_distribution(generation: Generation) -> bool:
    """Whether the distribution that is sampled from differs from the model's own, which vLLM reports by default."""
    scales = generation.temperature not in (0, 1)
    return scales or generation.truncates or generation.penalises or bool(generation.grammar)


class VllmEngine(OutsideEngine):
    follows_schemas = False
    follows_grammars = True  # its `guidance` backend is llguidance
    adjustments = ADJUSTMENTS
    takes_arrays = True

    def __init__(self, url: str) -> None:
        super().__init__(Link("vLLM", url, os.environ.get("VLLM_API_KEY")))
        self._prompts = PromptCache()
        self._served_name = ""
        self._checkpoint: str | None = None  # the name of the one that has replaced the server's own weights
        self._has_processed_logprobs = False  # until a probe shows it

    async def _inspect(self, model: str) -> Served:
        self._served_name, served = await find_model(self._link, model)
        self._has_processed_logprobs = False  # it may have been started again, with other flags
        self._checkpoint = await self._held_checkpoint()
        if self._checkpoint:
            return Served(served.context_window, served.adapters | {self._checkpoint})
        return served

    async def _held_checkpoint(self) -> str | None:
        try:
            version = (await self._link.fetch("/weight_info", _WeightInfo)).weight_version
        except Rejected:  # without that route, it has none for loading a checkpoint either
            return None
        return version if version and version.startswith(NAME_PREFIX) else None

    async def _sample(self, generation: Generation, adapter: Adapter | None) -> AsyncGenerator[Piece, None]:
        if adapter and adapter.is_whole:  # a restarted server would answer all the same, from its own weights
            if await self._held_checkpoint() != adapter.name:
                raise EngineError(f"{self} no longer holds the checkpoint {adapter.path}")
        elif self._checkpoint:
            raise EngineError(f"{self} holds a checkpoint of full fine-tuning in place of {self._model}. Restart it.")
        if _reshapes_distribution(generation) and not self._has_processed_logprobs:
            await self._require_processed_logprobs(adapter)
        async with aclosing(self._complete(generation, adapter)) as pieces:
            async for piece in pieces:
                yield piece

    def _complete(self, generation: Generation, adapter: Adapter | None) -> AsyncGenerator[Piece, None]:
        body = self._body(generation, adapter)
        return read_reply(self._link, "/v1/completions", body, VllmReader(generation), generation.coalesce)

    async def _require_processed_logprobs(self, adapter: Adapter | None) -> None:
        """Sample with a `top_p` that leaves one token. Its log-probability is 0 only if it is taken after that."""
        for prompt in _PROBE_PROMPTS:
            probe = Generation(prompt, max_tokens=1, stop_ids=frozenset(), top_p=MIN_TOP_P, stream=False)
            logprobs = [value async for _, values, _ in self._complete(probe, adapter) for value in values]
            if logprobs and abs(logprobs[0]) < 1e-6:
                self._has_processed_logprobs = True
                return
        raise EngineError(
            f"{self} gives log-probabilities before temperature and top_p, so this call could not be trained on. "
            "Start it with --logprobs-mode processed_logprobs."
        )

    def _body(self, generation: Generation, adapter: Adapter | None) -> dict[str, Any]:
        return {
            "model": adapter.name if adapter and not adapter.is_whole else self._served_name,
            "prompt": self._prompts.json(generation),
            "max_tokens": generation.max_tokens,
            "stop_token_ids": sorted(generation.stop_ids),
            "seed": generation.seed,
            # vLLM fills any of these that is left out from the model's generation config.
            "temperature": generation.temperature,
            "top_p": max(generation.top_p, MIN_TOP_P),
            "top_k": generation.top_k,
            "min_p": generation.min_p,
            "repetition_penalty": generation.repetition_penalty,
            "presence_penalty": generation.presence_penalty,
            "frequency_penalty": generation.frequency_penalty,
            "watermarking": False,
            "structured_outputs": {"grammar": generation.grammar} if generation.grammar else None,
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": adapter.name if adapter else None,
            "stream": generation.stream,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True} if generation.stream else None,
        }

    async def load_checkpoint(self, path: Path, version: int) -> None:
        await self._replace_weights(path, version)

    async def _load(self, adapter: Adapter) -> None:
        if adapter.is_whole:
            await self._reload(adapter)
            return
        try:
            await self._link.tell("/v1/load_lora_adapter", {"lora_name": adapter.name, "lora_path": str(adapter.path)})
        except Rejected as error:
            if error.status != 404:
                raise
            needs = "--enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and the gateway's file system"
            raise EngineError(f"{error} (it needs {needs})") from error

    async def _reload(self, checkpoint: Adapter) -> None:
        """Have the workers read the checkpoint from disk. The server keeps its name, which tells later clients."""
        try:
            await self._link.tell("/pause?mode=wait&clear_cache=true", {})
        except Rejected as error:
            if error.status != 404:
                raise
            needs = "VLLM_SERVER_DEV_MODE=1 and the gateway's file system"
            raise EngineError(f"{error} (for a whole checkpoint, it needs {needs})") from error
        try:
            await self._name_weights(f"{checkpoint.name}-partial")
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(checkpoint.path)}}
            await self._link.tell("/collective_rpc", reload)
            await self._name_weights(checkpoint.name)
        finally:
            await self._link.tell("/resume", {})

    async def _name_weights(self, name: str) -> None:
        await self._link.tell("/update_weight_version", {"new_version": name})
        self._checkpoint = name

    async def _unload(self, adapter: Adapter) -> None:
        await self._link.tell("/v1/unload_lora_adapter", {"lora_name": adapter.name})
