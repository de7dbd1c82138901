"""OpenAI Completions: a prompt of text or token ids, with no chat template."""

import codecs
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rolltap.gateway.dialects.base import Dialect, Exchange, Route
from rolltap.gateway.dialects.openai_shared import DONE, CompletionBody, error_body, invalid, refuse_unsupported, usage
from rolltap.gateway.json_body import read_json, typed, unread
from rolltap.gateway.types import Delta, Event, Finished, Request, RequestError, Text

_TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]

_DEFAULT_MAX_TOKENS = 16  # the API's own. A base model would otherwise fill the window


class _Body(CompletionBody):
    prompt: str | list[_TokenId | str | list[_TokenId]]
    echo: bool | None = None
    suffix: str | None = None
    logprobs: Annotated[int, Meta(ge=0)] | None = None  # how many alternatives to list beside each token


class CompletionsDialect(Dialect):
    paths = ("/v1/completions",)

    def parse(self, body: bytes, route: Route) -> Exchange:
        raw = read_json(body)
        wire = typed(raw, _Body)
        if wire.echo:
            raise invalid("echo", "echoing the prompt is not supported")
        if wire.suffix:
            raise invalid("suffix", "a suffix is not supported. Write the model's own infill markup into the prompt")
        if wire.logprobs:
            raise invalid("logprobs", "alternatives are not supported. Send 0, for the sampled tokens alone")
        refuse_unsupported(raw)
        request = Request(
            messages=(),
            prompt=_prompt(wire.prompt),
            sampling=wire.sampling(wire.max_tokens if "max_tokens" in raw else _DEFAULT_MAX_TOKENS),
            logprobs_field=None if wire.logprobs is None else "logprobs",
            n=wire.n or 1,
            stream=bool(wire.stream),
            model=wire.model or "",
            dialect="completions",
            ignored=tuple(sorted(set(unread(raw, wire)))),
        )
        return CompletionsExchange(request, route.model, wire.streams_usage())

    def error(self, error: RequestError) -> bytes:
        return error_body(error, "prompt")


def _prompt(prompt: str | list[int | str | list[int]]) -> str | tuple[int, ...]:
    only: str | Sequence[object] = prompt
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        only = prompt[0]  # a batch of one
    if not only:
        raise invalid("prompt", "it is empty")
    if isinstance(only, str):
        return only
    ids = tuple(token for token in only if isinstance(token, int))
    if len(ids) < len(only):
        raise invalid("prompt", "a batch of prompts is not supported. Send each in its own request")
    return ids


class CompletionsExchange(Exchange):
    def __init__(self, request: Request, model: str, stream_usage: bool) -> None:
        self.request = request
        self._head = {"id": f"cmpl-{secrets.token_hex(12)}", "object": "text_completion", "created": int(time.time())}
        self._head["model"] = request.model or model
        self._stream_usage = stream_usage

    def whole(self, finished: Finished) -> bytes:
        choices = [
            _choice(index, call.reply.content, call.finish_reason, _logprobs(finished, index))
            for index, call in enumerate(finished.calls)
        ]
        return msgspec.json.encode(self._head | {"choices": choices, "usage": usage(finished.calls)})

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta) and isinstance(event.part, Text):  # a reply to a bare prompt has no other parts
            return self._chunk(choices=[_choice(event.choice, event.part.text, None)])
        if not isinstance(event, Finished):
            return b""
        chunks = [
            self._chunk(choices=[_choice(index, "", call.finish_reason, _logprobs(event, index))])
            for index, call in enumerate(event.calls)
        ]
        if self._stream_usage:
            chunks.append(self._chunk(choices=[], usage=usage(event.calls)))
        return b"".join(chunks) + DONE

    def keep_alive(self) -> bytes:
        return self._chunk(choices=[_choice(0, "", None)])

    def error_event(self, error: RequestError) -> bytes:
        return b"data: %s\n\n" % error_body(error, "prompt")

    def _chunk(self, **fields: Any) -> bytes:
        return b"data: %s\n\n" % msgspec.json.encode(self._head | fields)


def _choice(index: int, text: str, finish: str | None, logprobs: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}


def _logprobs(finished: Finished, choice: int) -> dict[str, Any] | None:
    if not finished.tokens:
        return None
    tokens = finished.tokens[choice]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offsets = [0]  # in characters, from the start of the reply
    for token in tokens:
        offsets.append(offsets[-1] + len(decoder.decode(token.utf8)))
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "text_offset": offsets[:-1],
        "top_logprobs": None,
    }
