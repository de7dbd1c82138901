"""Sample a request's replies, and record them if they break off. Agents' calls, grading and confessions all use it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Self

from msgspec.structs import replace

from rolltap.core.errors import describe
from rolltap.gateway.episodes.cache import Episodes, LiveEpisode
from rolltap.gateway.episodes.history import is_needed, message_count, prefix_hashes
from rolltap.gateway.prompts.base import Answer, Prompt, Source
from rolltap.gateway.types import GRADING, Delta, Event, Finished, Held, Request, RequestError, Started
from rolltap.traces.store.writer import RecordError
from rolltap.traces.types import Call, CallStatus, Sampling, now

Send = Callable[[Event | Held], Awaitable[None]]
"""Hands an event to the client, and waits while the client is behind. Raises ConnectionError if it has gone."""


async def _discard(event: Event | Held) -> None:
    """Stand in for a client, where none is listening."""


class CallAttempt:
    """One attempt to answer a request, with one choice for each of `samplings`.

    Use it as a context manager. In the block: `sample`, record the calls, and only then `deliver` them. If the block
    fails or the client leaves, whatever was sampled is recorded as failed or undelivered.
    """

    def __init__(
        self,
        episodes: Episodes,
        episode: LiveEpisode,
        source: Source,
        request: Request,
        prompt: Prompt,
        samplings: Sequence[Sampling],
        send: Send = _discard,
        request_hash: str | None = None,  # None for a call that no later request may continue
    ) -> None:
        self.delivered = False
        self._episodes = episodes
        self._episode = episode
        self._draft = prompt.draft
        self._send = send
        self._context_window = source.context_window
        self._request_hash = request_hash
        self._started = False
        self._client_left = False
        self._last_token_at = time.monotonic()
        self._answers: list[Answer] = []
        for choice, sampling in enumerate(samplings):
            draft = _further_choice(prompt) if choice else prompt.draft
            draft = replace(draft, sampling=source.completed(sampling, prompt))
            self._answers.append(source.answer(request, Prompt(draft, prompt.ids)))

    async def sample(self) -> list[Call]:
        """Sample all choices together, streaming them to the client. If one fails, the others are cancelled."""
        if len(self._answers) == 1:
            await self._stream(0, self._answers[0])
            return self._calls()
        tasks = [asyncio.create_task(self._stream(choice, answer)) for choice, answer in enumerate(self._answers)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return self._calls()

    async def deliver(self, calls: Sequence[Call]) -> None:
        """Finish the client's reply. The calls must be on disk by now."""
        try:
            await self._send(Finished(tuple(calls), self._context_window))
        except ConnectionError:
            self._client_left = True
            raise
        self.delivered = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        client_left = isinstance(error, ConnectionError) and self._client_left
        if client_left or isinstance(error, asyncio.CancelledError):
            self._episode.silences[self._draft.call_id] = time.monotonic() - self._last_token_at
            await self._record_broken_off("undelivered")
        elif isinstance(error, Exception):
            reported = await self._fail(error)
            if reported is not error:
                raise reported from error

    async def _stream(self, choice: int, answer: Answer) -> None:
        draft = self._draft
        async with aclosing(answer.parts()) as stream:
            async for parts in stream:
                self._last_token_at = time.monotonic()
                try:
                    if not self._started:
                        self._started = True
                        await self._send(Started(draft.episode_id, draft.call_id, draft.prompt_tokens))
                    for part in parts:
                        await self._send(Delta(choice, part))
                    if not parts:
                        await self._send(Held())
                except ConnectionError:  # an engine may raise one too, and that is a failure
                    self._client_left = True
                    raise

    def _calls(self) -> list[Call]:
        """Build each choice's row, with as much of its reply as there is."""
        calls = []
        for answer in self._answers:
            call = replace(answer.row(), recorded_at=now())
            if self._request_hash is not None:
                call = replace(call, history_hash=prefix_hashes([call.reply], self._request_hash)[0])
            calls.append(call)
        return calls

    async def _fail(self, cause: Exception) -> RequestError:
        """Record a failure, and return the error for the client."""
        error = cause if isinstance(cause, RequestError) else RequestError("failed", describe(cause))
        draft = self._draft
        if draft.purpose in GRADING:
            await self._record_broken_off("failed", str(error))
            return error

        # A failed call leaves its episode unscored, so one that the agent's own request caused must not count as one.
        failed = error.kind in ("failed", "busy")
        if draft.route and error.kind != "context":  # only the conversation's length can be the policy's doing
            failed = True
            error = RequestError(error.kind, self._episodes.mask.apply(f"route {draft.route}: {error}"))
        if failed:
            if is_needed(draft) and self._request_hash is not None:
                self._episode.history.of_route(draft.route).unanswered[self._request_hash] = str(error)
            await self._record_broken_off("failed", str(error))
        elif self._started:
            await self._record_broken_off("undelivered", str(error))
        return error

    async def _record_broken_off(self, status: CallStatus, error: str | None = None) -> None:
        calls = [replace(call, status=status, error=error) for call in self._calls()]
        with suppress(RecordError):  # the writer has logged it
            await self._episodes.record(self._episode, calls)


def _further_choice(prompt: Prompt) -> Call:
    """Draft a second or later choice. Its row refers to the first choice's prompt, and does not store it again."""
    first = prompt.draft
    return replace(
        first,
        call_id=secrets.token_hex(8),
        parent_id=first.call_id,
        new_chain="choice",
        caller_id=None,
        shared_tokens=len(prompt.ids),
        prompt_ids=(),
        shared_messages=message_count(first),
        messages=(),
        tools=None,
        added=(),
        memory=first.memory and replace(first.memory, records=(), message=None),
    )
