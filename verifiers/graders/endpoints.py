"""One request to a judge's model: at an OpenAI-compatible URL, or through LiteLLM. No key leaves this module."""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from pydantic import ValidationError

from rolltap.core.errors import RolltapError, describe
from rolltap.traces.types import Message
from rolltap.verifiers.graders.episode_text import cut
from rolltap.verifiers.graders.settings import JudgeSettings

MAX_REPLY_BYTES = 1 << 20
_OVERFLOW = re.compile(r"context.?(length|window|size)|too long|maximum model length", re.IGNORECASE)
_Count = Annotated[int, Meta(ge=0, le=2**62)]


class JudgeError(RolltapError):
    def __init__(self, message: str, status: int | None = None, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait  # that the endpoint asked for
        self.passing = status is None or status in (408, 409, 429) or status >= 500
        self.overflow = status == 413 or (status in (400, 422) and bool(_OVERFLOW.search(message)))


class _Said(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Said
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None


class Reply(Struct, frozen=True):
    text: str
    cut_short: bool
    prompt_tokens: int
    completion_tokens: int


def lacking(settings: JudgeSettings) -> str | None:
    if settings.key_variable and not re.fullmatch(r"[!-~]+", _key(settings)):
        return f"the judge has no key: set {settings.key_variable}, which tasks.judge.key_variable names"
    if not (settings.url or find_spec("litellm")):
        return "a judge with no tasks.judge.url needs LiteLLM: run `pip install '.[hosted]'` in a clone of rolltap"
    return None


async def complete(settings: JudgeSettings, messages: Sequence[Message]) -> Reply:
    """Raises JudgeError."""
    body: dict[str, Any] = {"model": settings.model, "max_tokens": settings.max_tokens}
    body["messages"] = [{"role": message.role, "content": message.content} for message in messages]
    body |= {} if settings.temperature is None else {"temperature": settings.temperature}
    key = _key(settings)
    litellm = None if settings.url else await asyncio.to_thread(_import_litellm)
    try:
        async with asyncio.timeout(settings.seconds):
            data = await (_posted(settings.url, key, body) if settings.url else _relayed(litellm, key, body))
        completion = msgspec.json.decode(data, type=_Completion)
    except JudgeError:
        raise
    except TimeoutError:
        raise JudgeError(f"no reply within {settings.seconds:g} s. See tasks.judge.seconds") from None
    except Exception as error:
        raise JudgeError(f"no chat completion came back: {cut(_without(key, describe(error)), 300)}") from None
    choice, usage = completion.choices[0], completion.usage or _Usage()
    text = _without(key, choice.message.content or "")
    return Reply(text, choice.finish_reason == "length", usage.prompt_tokens or 0, usage.completion_tokens or 0)


def plain_judge(model: str, url: str | None, key_variable: str | None) -> Callable[[Sequence[Message]], Awaitable[str]]:
    """For a command whose flags name the judge: it gives a reply's text, and its errors name the flags."""

    def by_flags(text: str) -> str:
        return re.sub(r"tasks\.judge\.(\w+)", lambda key: f"--judge-{key[1].replace('_', '-')}", text)

    try:
        settings = JudgeSettings(model=model, url=url, key_variable=key_variable, max_tokens=1024)
    except ValidationError as error:
        first = error.errors()[0]
        raise RolltapError(by_flags(f"tasks.judge.{first['loc'][0]}: {first['msg']}")) from None
    if lack := lacking(settings):
        raise RolltapError(by_flags(lack))

    async def judge(messages: Sequence[Message]) -> str:
        try:
            return (await complete(settings, messages)).text
        except JudgeError as error:
            raise RolltapError(by_flags(str(error).removesuffix(". See tasks.judge.seconds"))) from None

    return judge


def _key(settings: JudgeSettings) -> str:
    return os.environ.get(settings.key_variable, "").strip() if settings.key_variable else ""


def _without(key: str, text: str) -> str:
    """A very short key is a placeholder, and may well be part of a grade."""
    return text.replace(key, "[key]") if len(key) >= 6 else text


async def _posted(url: str, key: str, body: dict[str, Any]) -> bytes:
    import aiohttp

    url = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    headers, data = {"Authorization": f"Bearer {key}"} if key else {}, b""
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
        http.post(url, json=body, headers=headers, allow_redirects=False) as response,
    ):
        async for chunk in response.content.iter_any():
            if len(data := data + chunk) > MAX_REPLY_BYTES:
                raise JudgeError(f"{url} sent over {MAX_REPLY_BYTES >> 20} MiB")
    if (status := response.status) == 200:
        return data
    said = cut(_without(key, " ".join(data.decode(errors="replace").split())), 400)
    if status in (401, 403):  # providers quote a part of the key
        said = "it wants another key. See tasks.judge.key_variable"
    wait = response.headers.get("Retry-After", "")
    raise JudgeError(f"{url} answered {status}: {said}", status, float(wait) if wait.isdecimal() else 0)


def _import_litellm() -> Any:
    """So set, it talks to the provider alone, reads no .env file and logs no request."""
    os.environ.update(
        LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True", LITELLM_MODE="PRODUCTION"
    )
    litellm: Any = import_module("litellm")
    litellm.telemetry, litellm.suppress_debug_info, litellm.disable_hf_tokenizer_download = False, True, True
    logging.getLogger("LiteLLM").disabled = True
    return litellm


async def _relayed(litellm: Any, key: str, body: dict[str, Any]) -> bytes:
    try:
        answer = await litellm.acompletion(**body, api_key=key or None, max_retries=0)
    except Exception as error:  # its text may quote a key that LiteLLM found by itself
        overflow = isinstance(error, litellm.ContextWindowExceededError)
        said = f"LiteLLM raised {type(error).__name__}. Check tasks.judge.model (provider/model) and the provider's key"
        raise JudgeError(said, 413 if overflow else getattr(error, "status_code", None)) from None
    return msgspec.json.encode(answer.model_dump(mode="json"))
