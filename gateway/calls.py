"""The path of one call: find its episode and its prompt, sample, record, and only then finish the reply."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial

from msgspec.structs import replace

from rolltap.gateway.engines.base import Engine, HostedEngine
from rolltap.gateway.episodes import Episodes, LiveEpisode, require_own
from rolltap.gateway.head import Head
from rolltap.gateway.history import History, continues, message_count, trail
from rolltap.gateway.hosted import HostedSource
from rolltap.gateway.intake import (
    purpose_of,
    require_known_distribution,
    resolve_sampling,
    with_previous,
    without_billing_line,
)
from rolltap.gateway.raw_prompts import text_of
from rolltap.gateway.remembering import Remembering, visit_of
from rolltap.gateway.sampled import SampledSource
from rolltap.gateway.source import Answer, Prompt, Source
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.types import ContextOverflow, Delta, Event, Finished, Refusal, Request, Started
from rolltap.traces.errors import describe
from rolltap.traces.types import CALLER_HEADER, Call, Episode, MemoryGrant, Recall
from rolltap.traces.writer import RecordError

Send = Callable[[Event], Awaitable[None]]
"""Hands an event to the client, and waits while the client is behind. Raises ConnectionError if it has gone."""


class Gateway:
    def __init__(self, model: str, codec: Codec | None, engine: Engine | HostedEngine, episodes: Episodes) -> None:
        self.model = model
        self.codec = codec
        self.engine = engine
        self.episodes = episodes
        self.head: Head | None = None  # None: this engine takes none
        self.memory: Remembering | None = None
        self.source: Source
        if isinstance(engine, HostedEngine):
            self.source = HostedSource(engine)
        else:
            assert codec
            self.source = SampledSource(codec, engine)

    def remembering(self) -> Remembering:
        if not self.memory:
            raise Refusal("not_found", "this gateway has no memory: start it with --memory FILE")
        return self.memory

    async def call(self, request: Request, episode_id: str | None, send: Send) -> None:
        request = without_billing_line(request)
        hashes = trail(request.messages)
        episode_id = episode_id or await self._episode_of(request, hashes, claim=True) or self.episodes.start_unnamed()
        async with self.episodes.use(episode_id, create=True) as episode:
            await self.episodes.require_open(episode)
            if request.caller_id and request.caller_id not in episode.history.calls:
                raise Refusal("invalid", f"{CALLER_HEADER} names no call of episode {episode_id}")
            if request.namespace:
                await self.episodes.bind(episode, request.namespace)
            task = asyncio.current_task()
            assert task
            episode.calling.add(task)
            try:
                await self._answer(*_whole(request, hashes, episode), episode, send)
            except asyncio.CancelledError:
                if episode.row.status == "open":
                    raise
                task.uncancel()
                raise Refusal("ended", f"episode {episode_id} has ended") from None
            finally:
                episode.calling.discard(task)

    async def count(self, request: Request, episode_id: str | None) -> int:
        """The tokens in the prompt that `call` would build. Nothing is recorded."""
        request = without_billing_line(request)
        hashes = trail(request.messages)
        if not (episode_id := episode_id or await self._episode_of(request, hashes, claim=False)):
            return await self._count(request, hashes, Episode(episode_id=""), History())
        async with self.episodes.use(episode_id, create=True) as episode:
            return await self._count(*_whole(request, hashes, episode), episode.row, episode.history)

    async def _count(self, request: Request, hashes: Sequence[str], episode: Episode, history: History) -> int:
        if request.namespace:
            require_own(
                episode := replace(episode, memory=episode.memory or MemoryGrant(request.namespace)), request.namespace
            )
        draft = self.draft(request, episode)
        if episode.memory:
            with suppress(ContextOverflow):
                plain = self.source.prompt(draft, request, hashes, history)
                request, _ = await self._recalled(request, hashes, draft, plain, episode, history, trial=True)
        return await self.source.count(draft, request, hashes, history)

    async def _episode_of(self, request: Request, hashes: Sequence[str], claim: bool) -> str | None:
        """For a request that names none: the episode whose reply it continues, unless that is another namespace's."""
        if (found := await self._continued(request, hashes, claim)) and self.memory:
            async with self.episodes.use(found, create=True) as episode:
                if episode.row.memory and episode.row.memory.namespace != request.namespace:
                    return None
        return found

    async def _continued(self, request: Request, hashes: Sequence[str], claim: bool) -> str | None:
        unnamed, namespace = self.episodes.unnamed, request.namespace
        if request.previous:
            async with self.episodes.use(request.previous.episode_id, create=True) as episode:
                if episode.row.memory:
                    require_own(episode.row, namespace or "")
            return request.previous.episode_id
        if request.prompt is not None and self.codec:
            return unnamed.of_text(text_of(request.prompt, self.codec), namespace)
        if claim and hashes and (retried := unnamed.of_retry((namespace, hashes[-1]), request.repeated)):
            return retried
        replies = [(key, m) for key, m in zip(hashes, request.messages, strict=True) if m.role == "assistant"]
        return await unnamed.of_replies(replies, namespace, claim)

    async def _prompt(
        self, request: Request, hashes: Sequence[str], episode: LiveEpisode
    ) -> tuple[Request, Prompt, str]:
        """With the hash of its history. A request also tells which earlier replies arrived, and that is recorded."""
        draft, history = self.draft(request, episode.row), episode.history
        prompt = self.source.prompt(draft, request, hashes, history)
        asked = history.asked(prompt.draft)
        if lost := self.episodes.never_arrived(episode, asked, draft, request.repeated):
            await self.episodes.record(episode, [replace(call, status="undelivered") for call in lost])
            prompt = self.source.prompt(draft, request, hashes, history)
        parent = history.calls.get(prompt.draft.parent_id or "")
        if parent and parent.status == "undelivered" and continues(prompt.draft):
            await self.episodes.record(episode, [replace(parent, status="delivered")])
        if episode.row.memory:
            request, prompt = await self._recalled(request, hashes, draft, prompt, episode.row, history)
        return request, prompt, asked

    async def _recalled(
        self,
        request: Request,
        hashes: Sequence[str],
        draft: Call,
        plain: Prompt,
        episode: Episode,
        history: History,
        trial: bool = False,
    ) -> tuple[Request, Prompt]:
        visit = visit_of(episode)
        assert visit
        if not self.memory:
            unused = Recall(namespace=visit.namespace, error="this gateway was started with no memory")
            return request, Prompt(replace(plain.draft, memory=unused), plain.ids)
        build = partial(self.source.prompt, draft, hashes=hashes, history=history)
        max_tokens = (episode.sampling and episode.sampling.max_tokens) or request.sampling.max_tokens
        return await self.memory.recalled(visit, request, plain, history, build, max_tokens, trial)

    async def _answer(self, request: Request, hashes: Sequence[str], episode: LiveEpisode, send: Send) -> None:
        if not isinstance(self.engine, HostedEngine):
            require_known_distribution(request, episode.row.sampling, self.engine)
        request, prompt, asked = await self._prompt(request, hashes, episode)
        answers = [self.source.answer(request, choice) for choice in self._choices(request, prompt, episode)]
        draft, delivered = prompt.draft, False
        unsent = [Started(draft.episode_id, draft.call_id, draft.prompt_tokens)]

        async def relay(choice: int, answer: Answer) -> None:
            async with aclosing(answer.parts()) as stream:
                async for parts in stream:
                    if unsent:
                        await send(unsent.pop())
                    for part in parts:
                        await send(Delta(choice, part))

        def rows(**facts: object) -> list[Call]:
            calls = [answer.row() for answer in answers]
            return [replace(call, history_hash=trail([call.reply], asked)[0], **facts) for call in calls]

        try:
            await all_or_none([relay(choice, answer) for choice, answer in enumerate(answers)])
            finished = rows()
            if self.memory and (visit := visit_of(episode.row)):
                finished[0] = await self.memory.observed(visit, finished[0], episode.history)
            await self.episodes.require_open(episode)
            await self.episodes.record(episode, finished)
            if request.prompt is not None and self.codec:
                self.episodes.unnamed.note_text(draft.episode_id, text_of(request.prompt, self.codec), finished)
            await send(Finished(tuple(finished)))
            delivered = True
        except (asyncio.CancelledError, ConnectionError):
            with suppress(RecordError):  # the writer has logged it, and there is no client to tell
                await self.episodes.record(episode, rows(status="undelivered"))
            raise
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else Refusal("failed", describe(error))
            failed = refusal.kind in ("failed", "busy")  # any other is the request's doing, and voids no episode
            if failed and draft.purpose == "task":
                episode.history.unanswered[asked] = str(refusal)
            if failed or not unsent:
                with suppress(RecordError):
                    status = "failed" if failed else "undelivered"
                    await self.episodes.record(episode, rows(status=status, error=str(refusal)))
            raise refusal from None if refusal is error else error
        finally:
            self.episodes.unnamed.note_attempt((request.namespace, asked), draft.episode_id, delivered)

    def draft(self, request: Request, episode: Episode) -> Call:
        return Call(
            call_id=secrets.token_hex(8),
            episode_id=episode.episode_id,
            caller_id=request.caller_id,
            purpose=purpose_of(request, episode.side_calls),
            ignored=request.ignored,
            dialect=request.dialect,
            model=self.model,
            requested_model=request.model,
            template_options=request.template_options,
            requested_sampling=request.sampling,
        )

    def _choices(self, request: Request, prompt: Prompt, episode: LiveEpisode) -> list[Prompt]:
        drafts = [prompt.draft, *(further_choice(prompt) for _ in range(1, request.n))]
        # Calls in flight together must not draw the same numbers.
        place = len(episode.history.calls) + ((len(episode.calling) - 1) << 32)
        samplings = [resolve_sampling(request.sampling, episode.row.sampling, place, at) for at in range(request.n)]
        return [
            Prompt(replace(draft, sampling=self.source.completed(sampling, prompt)), prompt.ids)
            for draft, sampling in zip(drafts, samplings, strict=True)
        ]


def further_choice(prompt: Prompt) -> Call:
    """A draft that shares the first choice's prompt."""
    first = prompt.draft
    sibling = replace(first, call_id=secrets.token_hex(8), parent_id=first.call_id, new_chain="choice")
    sibling = replace(sibling, shared_tokens=len(prompt.ids), prompt_ids=(), tools=None, added=(), caller_id=None)
    sibling = replace(sibling, memory=first.memory and replace(first.memory, records=(), message=None))
    return replace(sibling, shared_messages=message_count(first), messages=())


def _whole(request: Request, hashes: list[str], episode: LiveEpisode) -> tuple[Request, list[str]]:
    whole = with_previous(request, episode.row.episode_id, episode.history)
    return whole, hashes if whole is request else trail(whole.messages)


async def all_or_none(work: Sequence[Awaitable[None]]) -> None:
    """Run together. When one fails, the others are cancelled."""
    if len(work) == 1:
        return await work[0]
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
