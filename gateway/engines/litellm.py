"""A hosted model of any provider, through LiteLLM."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from rolltap.core.chat_client import import_litellm
from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.engines.base import EngineError, Outcome
from rolltap.gateway.engines.litellm_wire import HostedReply, conversation, left_out, options
from rolltap.gateway.types import ContextOverflow, Held, Part, Request, RequestError
from rolltap.traces.types import Sampling

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"(?<=key=)[^\s&'\"]+|(?<=Bearer )[^\s'\"]+|\bsk-[\w*.-]{8,}")
_TOKEN_COUNT = re.compile(r"\d{2,9}(?= tokens| maximum)|(?<=\()\d{2,9}(?=\))")
_OUR_NAMES = {"response_format": "response_schema"}
_OPEN_SERVERS_ONLY = ("min_p", "repetition_penalty")  # vLLM and its like add these to OpenAI's API


class LiteLlmEngine:
    def __init__(
        self, model: str, api_base: str | None, context_window: int | None, api_key: str | None = None
    ) -> None:
        self._litellm = import_litellm()
        self._litellm.REPEATED_STREAMING_CHUNK_LIMIT = sys.maxsize  # a model that loops is recorded, not retried
        self._model = model
        self._api_base = api_base
        self._window = context_window
        self._api_key = api_key
        try:
            self._name, self._provider, *_ = self._litellm.get_llm_provider(model, api_base=api_base)
        except Exception:
            raise RolltapError(
                f"LiteLLM knows no provider for {model!r}. Name it as provider/model, such as openai/{model}."
            ) from None
        known = self._litellm.model_cost
        self._limits: dict[str, Any] = known.get(model) or known.get(self._name) or {}

    async def answer(self, request: Request, sampling: Sampling) -> AsyncGenerator[Part | Held | Outcome, None]:
        if self._window and (tokens := await self.count(request)) >= self._window:
            raise ContextOverflow(tokens, self._window)
        reply = HostedReply()
        try:
            taken, ignored = self._options(request, sampling)
            streaming = {"stream": True, "stream_options": {"include_usage": True}} if request.stream else {}
            # No retries: the agent has its own, and each call that it pays for is then on record.
            answer = await self._litellm.acompletion(
                model=self._model,
                api_base=self._api_base,
                api_key=self._api_key,
                max_retries=0,
                **conversation(request),
                **taken,
                **streaming,
            )
            if request.stream:
                async with aclosing(answer):
                    async for chunk in answer:
                        for part in reply.feed(chunk.model_dump()):
                            yield part
                        if reply.holds_calls:
                            yield Held()
            else:
                for part in reply.feed(answer.model_dump()):
                    yield part
        except RequestError:
            raise
        except Exception as error:
            raise await self._translated(error, request) from None  # the cause may hold a key
        for item in reply.end(ignored):
            yield item

    async def count(self, request: Request) -> int:
        """An estimate, made here: few providers publish their tokenizer."""
        try:
            count: int = await asyncio.to_thread(
                self._litellm.token_counter, self._model, use_default_image_token_count=True, **conversation(request)
            )
        except Exception as error:
            raise RequestError(
                "invalid", f"cannot count this request's tokens: {without_keys(describe(error))}"
            ) from None
        return count

    async def close(self) -> None:
        await self._litellm.close_litellm_async_clients()

    def _options(self, request: Request, sampling: Sampling) -> tuple[dict[str, Any], tuple[str, ...]]:
        """LiteLLM can drop what a model does not take, but does not say what it dropped."""
        taken, ignored = options(request, sampling), left_out(request)
        if "max_tokens" in taken and (limit := self._limits.get("max_output_tokens")):
            taken["max_tokens"] = min(taken["max_tokens"], limit)
        for name in list(taken):
            if self._takes(name, taken[name]):
                continue
            if name in sampling.adjustments and name != "top_k":  # Gemini CLI sends a top_k with every request
                raise RequestError("invalid", f"{self._model} cannot sample with {name}. Leave it out", name)
            ignored.append(_OUR_NAMES.get(name, name))
            del taken[name]
        return taken, tuple(ignored)

    def _takes(self, name: str, value: Any) -> bool:
        """Whether the model takes an argument. LiteLLM knows that only for the arguments of OpenAI's API."""
        try:
            sent = self._litellm.get_optional_params(self._name, custom_llm_provider=self._provider, **{name: value})
        except self._litellm.UnsupportedParamsError:
            return False
        if name in sent.get("extra_body", ()):  # it would go unchecked to a server of OpenAI's API
            return self._limits.get("litellm_provider") not in ("openai", "azure")
        return name not in _OPEN_SERVERS_ONLY

    async def _translated(self, error: Exception, request: Request) -> RolltapError:
        error = getattr(error, "original_exception", None) or error
        status, said = getattr(error, "status_code", None), without_keys(describe(error))[:600]
        if isinstance(error, self._litellm.ContextWindowExceededError):
            counts = [int(count) for count in _TOKEN_COUNT.findall(said)][:2]
            if len(counts) == 2:
                return ContextOverflow(max(counts), min(counts))
            tokens = await self.count(request)
            window = self._limits.get("max_input_tokens") or tokens
            return ContextOverflow(max(tokens, window), window)
        if status == 401:  # not in its own words, which quote part of the key
            advice = "Check api_key_env." if self._api_key else "Set the provider's key where the gateway runs."
            return EngineError(f"{self._provider} got no valid key. {advice}")
        if status == 429:
            return RequestError("busy", f"{self._provider} limits the rate of calls: {said}")
        if status in (400, 413, 422):
            return RequestError("invalid", f"{self._provider} refused the request: {said}")
        return EngineError(f"{self._provider} failed: {said}")


def without_keys(text: str) -> str:
    keys = [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= 8]
    for key in sorted(keys, key=len, reverse=True):
        text = text.replace(key, "[key]")
    return _SECRET_TEXT.sub("[key]", text)
