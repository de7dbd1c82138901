"""Replies from a hosted model. They have no token ids, so they are stored and scored, and never trained on."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from rolltap.gateway.engines.base import EngineError, HostedEngine, Outcome
from rolltap.gateway.episodes.history import History
from rolltap.gateway.prompts.base import Answer, Prompt
from rolltap.gateway.recall.injection import quoted
from rolltap.gateway.types import Held, Part, Request, RequestError, reply_of
from rolltap.traces.types import Call, Sampling

# Each dialect's name for `allowed_tools`. A provider is offered only those tools.
_ALLOWED_TOOLS = ("tool_choice.allowed_tools", "toolConfig.functionCallingConfig.allowedFunctionNames")


class HostedSource:
    context_window: int | None = None

    def __init__(self, engine: HostedEngine) -> None:
        self._engine = engine

    async def prompt(self, draft: Call, request: Request, hashes: Sequence[str], history: History) -> Prompt:
        if request.prompt is not None:
            raise RequestError("invalid", "a hosted model takes messages, not a plain prompt", "prompt")
        if field := request.logprobs_field:
            raise RequestError("invalid", f"{field}: a hosted model gives no log-probabilities. Leave it out", field)
        ignored = tuple(name for name in draft.ignored if name not in _ALLOWED_TOOLS)
        draft = replace(draft, trainable=False, response_schema=request.response_schema, ignored=ignored)
        return Prompt(history.place(draft, request, hashes))

    def completed(self, sampling: Sampling, prompt: Prompt) -> Sampling:
        if sampling.top_p == 1 and prompt.draft.requested_sampling.top_p != 1:
            return replace(sampling, top_p=None)  # it cuts nothing, and some providers refuse it beside a temperature
        return sampling

    def answer(self, request: Request, prompt: Prompt) -> Answer:
        return _Hosted(prompt.draft, self._engine, quoted(request))

    async def count(self, draft: Call, request: Request, hashes: Sequence[str], history: History) -> int:
        return await self._engine.count(quoted(request))


class _Hosted:
    def __init__(self, draft: Call, engine: HostedEngine, request: Request) -> None:
        self._draft = draft
        self._engine = engine
        self._request = request
        self._parts: list[Part] = []

    async def parts(self) -> AsyncGenerator[Sequence[Part], None]:
        async with aclosing(self._engine.answer(self._request, self._draft.sampling)) as stream:
            async for item in stream:
                if isinstance(item, Outcome):
                    self._end(item)
                    break
                parts = [] if isinstance(item, Held) else [item]
                self._parts += parts
                yield parts
            else:
                raise EngineError("the provider's reply broke off")
        yield []

    def row(self) -> Call:
        return replace(self._draft, reply=reply_of(self._parts))

    def _end(self, outcome: Outcome) -> None:
        self._draft = replace(
            self._draft,
            finish_reason=outcome.finish,
            prompt_tokens=outcome.prompt_tokens,
            completion_tokens=outcome.completion_tokens,
            malformed=outcome.malformed,
            ignored=tuple(dict.fromkeys((*self._draft.ignored, *outcome.ignored))),
        )
