"""One request to a model at an OpenAI-compatible URL. No key leaves this module."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import msgspec

from rolltap.core.errors import RolltapError, describe

Messages = Sequence[Mapping[str, str]]


class NoReply(RolltapError):
    """The endpoint is out of reach, or refused."""


class Reply(NamedTuple):
    text: str
    prompt_tokens: int  # 0 if the endpoint does not say


class Chat(NamedTuple):
    url: str
    model: str
    key_variable: str
    seconds: float

    def ask(self, messages: Messages, **options: object) -> Reply:
        url = self.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        body = msgspec.json.encode({"model": self.model, "messages": messages, **options})
        try:
            request = Request(url, body, {"Content-Type": "application/json"})
            if key := os.environ.get(self.key_variable, "").strip():
                request.add_unredirected_header("Authorization", f"Bearer {key}")
            with urlopen(request, timeout=self.seconds) as response:
                answer = msgspec.json.decode(response.read(1 << 20))
            text = str(answer["choices"][0]["message"]["content"] or "").rpartition("</think>")[2]
            return Reply(text, int((answer.get("usage") or {}).get("prompt_tokens") or 0))
        except HTTPError as error:  # neither a provider's words nor a refused header are quoted: they may hold the key
            with error:
                cause = f"HTTP {error.code}" + f". Is its key in {self.key_variable}?" * (error.code in (401, 403))
        except Exception as error:
            cause = describe(error) if isinstance(error, OSError) else "it gave no chat completion"
        raise NoReply(f"the model at {url} failed: {cause}")
