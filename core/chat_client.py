"""Ask an outside model for one chat completion: at an OpenAI-compatible URL, or through LiteLLM.

No key leaves this module, in a reply or in an error.
"""

import asyncio
import logging
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import msgspec
from msgspec import Meta, Struct

from rolltap.core.errors import RolltapError, describe
from rolltap.core.text import cut_middle

MAX_REPLY_BYTES = 1 << 20
_OVERFLOW = re.compile(r"context.?(length|window|size)|too long|maximum model length", re.IGNORECASE)

Messages = Sequence[Mapping[str, str]]
_Count = Annotated[int, Meta(ge=0, le=2**62)]


class NoReply(RolltapError):
    """The model gave no usable reply."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds that the endpoint asked for
        self.retryable = status is None or status in (408, 409, 429) or status >= 500
        self.overflow = status == 413 or (status in (400, 422) and bool(_OVERFLOW.search(message)))


class Reply(NamedTuple):
    text: str
    prompt_tokens: int  # both counts are 0 if the endpoint does not say
    completion_tokens: int
    cut_short: bool


class _Message(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None


@dataclass(frozen=True)
class Chat:
    url: str | None
    """A base URL. With none, `model` is a LiteLLM name."""
    model: str
    key_variable: str | None
    seconds: float
    """For each request."""
    setting_names: Mapping[str, str] = field(default_factory=dict)
    """The config key or flag that sets each field above, for errors to point at."""
    quote_errors: bool = False
    """Whether an error quotes the endpoint's own words, which may repeat the prompt."""
    use_proxy: bool = True
    """Whether HTTP_PROXY, HTTPS_PROXY and NO_PROXY apply to `url`."""

    def missing_requirements(self) -> str | None:
        """Say what is missing before a request can be sent: the key, or LiteLLM."""
        if self.key_variable and not re.fullmatch(r"[!-~]+", self._key):
            return f"the model has no key: set {self.key_variable}, which {self._name_of('key_variable')} names"
        if not self.url and not find_spec("litellm"):
            install = "run `pip install '.[hosted]'` in a clone of rolltap"
            return f"a model with no {self._name_of('url')} needs LiteLLM: {install}"
        return None

    async def complete(self, messages: Messages, **options: object) -> Reply:
        """Send one request, with `options` as further fields of its body. Raises NoReply."""
        body = {"model": self.model, "messages": [dict(message) for message in messages], **options}
        litellm = None if self.url else await asyncio.to_thread(import_litellm)
        try:
            async with asyncio.timeout(self.seconds):
                if self.url:
                    data = await self._post(self.url, body)
                else:
                    data = await self._call_litellm(litellm, body)
            completion = msgspec.json.decode(data, type=_Completion)
        except NoReply:
            raise
        except TimeoutError:
            raise NoReply(f"{self._endpoint} sent no reply within {self.seconds:g} s{self._see('seconds')}") from None
        except Exception as error:
            raise NoReply(f"no chat completion came from {self._endpoint}: {self._quote(describe(error))}") from None

        choice = completion.choices[0]
        usage = completion.usage or _Usage()
        return Reply(
            text=self._without_key(choice.message.content or ""),
            prompt_tokens=usage.prompt_tokens or 0,
            completion_tokens=usage.completion_tokens or 0,
            cut_short=choice.finish_reason == "length",
        )

    def ask(self, messages: Messages, **options: object) -> Reply:
        """Call `complete` from blocking code, and drop the reasoning from the reply."""
        # In a thread of its own, since the caller's may be running an event loop, as a notebook's is.
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(asyncio.run, self.complete(messages, **options)).result()
        return reply._replace(text=reply.text.rpartition("</think>")[2])

    async def _post(self, base_url: str, body: Mapping[str, object]) -> bytes:
        import aiohttp

        url = base_url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        proxy = _proxy_for(url) if self.use_proxy else None
        data = b""
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
            http.post(url, json=body, headers=headers, proxy=proxy, allow_redirects=False) as response,
        ):
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > MAX_REPLY_BYTES:
                    raise NoReply(f"{url} sent over {MAX_REPLY_BYTES >> 20} MiB")
        if response.status == 200:
            return data

        message = f"{url} answered HTTP {response.status}"
        if response.status in (401, 403):  # never quoted, since providers repeat a part of the key
            message += f". Is its key in {self.key_variable}?" if self.key_variable else ". It wants a key."
            message += self._see("key_variable").removeprefix(".")
        elif self.quote_errors:
            message += f": {self._quote(data.decode(errors='replace'))}"
        retry_after = response.headers.get("Retry-After", "")
        raise NoReply(message, response.status, retry_after=float(retry_after) if retry_after.isdecimal() else 0)

    async def _call_litellm(self, litellm: Any, body: Mapping[str, object]) -> bytes:
        try:
            answer = await litellm.acompletion(**body, api_key=self._key or None, max_retries=0)
        except Exception as error:  # its text may quote a key that LiteLLM found by itself
            advice = f"Check {self._name_of('model')} (provider/model) and the provider's key"
            overflow = isinstance(error, litellm.ContextWindowExceededError)
            status = 413 if overflow else getattr(error, "status_code", None)
            raise NoReply(f"LiteLLM raised {type(error).__name__}. {advice}", status) from None
        return msgspec.json.encode(answer.model_dump(mode="json"))

    @property
    def _key(self) -> str:
        return os.environ.get(self.key_variable, "").strip() if self.key_variable else ""

    @property
    def _endpoint(self) -> str:
        return self.url or self.model

    def _name_of(self, setting: str) -> str:
        return self.setting_names.get(setting, setting)

    def _see(self, setting: str) -> str:
        return f". See {self.setting_names[setting]}" if setting in self.setting_names else ""

    def _without_key(self, text: str) -> str:
        # A very short key is a placeholder, and may well be part of a grade.
        return text.replace(self._key, "[key]") if len(self._key) >= 6 else text

    def _quote(self, text: str) -> str:
        """Make outside text fit for an error: one short line of valid UTF-8, with no key or URL password."""
        line = self._without_key(" ".join(text.split()))
        line = re.sub(r"://[^/\s]*@", "://", line)  # aiohttp's errors may spell out the proxy's URL
        return cut_middle(line, keep=400, marker=" [...] ").encode(errors="replace").decode()


def _proxy_for(url: str) -> str | None:
    """Find the proxy that the environment names. aiohttp's own `trust_env` would also send what ~/.netrc holds."""
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def import_litellm() -> Any:
    """Import LiteLLM, set up so that it talks to the provider alone, reads no .env file and logs no request."""
    os.environ.update(
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        LITELLM_MODE="PRODUCTION",  # or it takes keys from any .env file that it finds
        MAX_IMAGE_URL_DOWNLOAD_SIZE_MB="0",  # or the gateway would fetch any address that an agent names
    )
    litellm: Any = import_module("litellm")
    litellm.telemetry = False
    litellm.suppress_debug_info = True
    litellm.disable_hf_tokenizer_download = True
    logging.getLogger("LiteLLM").disabled = True
    return litellm
