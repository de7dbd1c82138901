"""SGLang, through its /generate route."""

import os
import secrets
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec import Struct

from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.remote.base import MIN_TOP_P, Adapter, OutsideEngine, Piece, Served, check_counts
from rolltap.gateway.engines.remote.connection import Fault, Link
from rolltap.gateway.engines.remote.model_list import find_model
from rolltap.gateway.engines.remote.stream import read_reply
from rolltap.gateway.types import RequestError
from rolltap.traces.types import ADJUSTMENTS, PENALTIES


class ServerInfo(Struct, frozen=True):
    max_req_input_len: int  # below the model's window: it keeps a margin, and its cache may be smaller
    incremental_streaming_output: bool = False  # otherwise each event repeats the reply so far
    sampling_mask_max_tokens: int = 0
    enable_deterministic_inference: bool = False
    enable_watermark: bool = False


class _End(Struct):
    type: str
    message: str = ""
    status_code: int | None = None


class _Meta(Struct, gc=False):
    finish_reason: _End | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    output_token_logprobs: list[tuple[float, int, str | None]] = []  # after penalties and temperature
    output_token_sampling_logprobs: list[float] = []  # after top_p, top_k and min_p too


class _Event(Struct, gc=False):
    output_ids: list[int] = []
    meta_info: _Meta | None = None
    error: Fault | None = None


_decode = msgspec.json.Decoder(_Event).decode


class SglangReader:
    def __init__(self, generation: Generation, incremental: bool) -> None:
        self._generation = generation
        self._incremental = incremental
        self._count = 0

    def read(self, events: list[bytes]) -> Piece:
        ids: list[int] = []
        logprobs: list[float] = []
        for event in map(_decode, events if self._incremental else events[-1:]):
            meta = event.meta_info
            if event.error or not meta:
                raise (event.error or Fault("an event has no meta_info")).error("SGLang")
            end = meta.finish_reason
            if end and end.type not in ("stop", "length"):
                raise Fault(f"{end.type}: {end.message}", end.status_code).error("SGLang")
            # An event in mid-reply shares its lists with the server, which may add to them after it has counted.
            new = slice(None) if self._incremental else slice(self._count, None if end else meta.completion_tokens)
            more = event.output_ids[new]
            scored = meta.output_token_logprobs[new]
            if self._generation.truncates:
                values = meta.output_token_sampling_logprobs[new]
            else:
                values = [logprob for logprob, _, _ in scored]
            self._count += len(more)
            check_counts("SGLang", self._generation, self._count, meta.prompt_tokens, meta.completion_tokens)
            if more != [token for _, token, _ in scored] or len(values) != len(more):
                raise EngineError(f"SGLang gave {len(more)} ids without a log-probability for each")
            ids += more
            logprobs += values
            if end:
                return ids, logprobs, "stop" if end.type == "stop" else "length"
        return ids, logprobs, None


class SglangEngine(OutsideEngine):
    def __init__(self, url: str) -> None:
        super().__init__(Link("SGLang", url, os.environ.get("SGLANG_API_KEY")))
        self._info = ServerInfo(0)

    @property
    def adjustments(self) -> tuple[str, ...]:
        return ADJUSTMENTS if self._info.sampling_mask_max_tokens else PENALTIES

    async def _inspect(self, model: str) -> Served:
        _, served = await find_model(self._link, model)
        self._info = await self._link.fetch("/server_info", ServerInfo)
        return Served(min(served.context_window, self._info.max_req_input_len + 1), served.adapters)

    def _sample(self, generation: Generation, adapter: Adapter | None) -> AsyncGenerator[Piece, None]:
        body = {
            "input_ids": generation.prompt_ids,
            "sampling_params": self._sampling(generation),
            "lora_path": adapter.name if adapter else None,
            "return_logprob": True,
            "return_sampling_mask": generation.truncates,
            "stream": generation.stream,
        }
        reader = SglangReader(generation, self._info.incremental_streaming_output)
        return read_reply(self._link, "/generate", body, reader, generation.coalesce)

    def _top_k(self, generation: Generation) -> int:
        if not generation.truncates:
            return -1
        # Only a sampling mask comes with log-probabilities after top_p, and it needs a top_k. Tokens that tie at the
        # cut also count towards the mask's limit, hence half of it.
        limit = self._info.sampling_mask_max_tokens // 2
        if not limit:
            raise EngineError(f"{self} is too old to give log-probabilities after top_p. Update it, or use top_p 1.")
        if generation.top_k > limit:
            raise RequestError("invalid", f"this SGLang server takes a top_k of at most {limit}", "top_k")
        return generation.top_k or limit

    def _sampling(self, generation: Generation) -> dict[str, Any]:
        seed = generation.seed
        if seed is None and self._info.enable_deterministic_inference:
            seed = secrets.randbits(63)  # it would take 42, and a group's episodes would all be alike
        return {
            "max_new_tokens": generation.max_tokens,
            "stop_token_ids": sorted(generation.stop_ids),
            "sampling_seed": seed,
            "json_schema": generation.schema,
            # It fills any of these that is left out from --preferred-sampling-params.
            "temperature": generation.temperature,
            "top_p": max(generation.top_p, MIN_TOP_P),
            "top_k": self._top_k(generation),
            "min_p": generation.min_p,
            "repetition_penalty": generation.repetition_penalty,
            "presence_penalty": generation.presence_penalty,
            "frequency_penalty": generation.frequency_penalty,
        } | ({"watermark": {"enabled": False}} if self._info.enable_watermark else {})

    async def _load(self, adapter: Adapter) -> None:
        await self._link.tell("/load_lora_adapter", {"lora_name": adapter.name, "lora_path": str(adapter.path)})

    async def _unload(self, adapter: Adapter) -> None:
        await self._link.tell("/unload_lora_adapter", {"lora_name": adapter.name})
