"""Where replies come from: an engine that samples token ids, or a hosted model."""

from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple, Protocol

from rolltap.gateway.episodes.history import History
from rolltap.gateway.types import Part, Request
from rolltap.traces.types import Call, Sampling


class Prompt(NamedTuple):
    draft: Call  # placed in its episode, with all but the reply
    ids: Sequence[int] = ()


class Answer(Protocol):
    """One choice."""

    def parts(self) -> AsyncGenerator[Sequence[Part], None]:
        """Yield the reply's parts as they arrive. Yields at least once."""

    def row(self) -> Call:
        """Return the draft, with as much of the reply as there is."""


class Source(Protocol):
    @property
    def context_window(self) -> int | None: ...

    async def prompt(self, draft: Call, request: Request, hashes: Sequence[str], history: History) -> Prompt: ...

    def completed(self, sampling: Sampling, prompt: Prompt) -> Sampling:
        """Fill in the defaults and limits that the engine will use. Refuses a prompt that leaves no room."""

    def answer(self, request: Request, prompt: Prompt) -> Answer: ...

    async def count(self, draft: Call, request: Request, hashes: Sequence[str], history: History) -> int: ...


class Renderer(NamedTuple):
    """Builds one call's prompt. It may do so twice: once as the request came, and once with recalled text."""

    source: Source
    draft: Call
    hashes: Sequence[str]  # the prefix hashes of the request's messages
    history: History

    async def render(self, request: Request) -> Prompt:
        return await self.source.prompt(self.draft, request, self.hashes, self.history)

    async def count_tokens(self, request: Request) -> int:
        return await self.source.count(self.draft, request, self.hashes, self.history)
