"""The path of one call: find its episode and its prompt, sample, record, and only then finish the reply."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from msgspec.structs import replace

from rolltap.core.errors import describe
from rolltap.gateway.confession.head import Head
from rolltap.gateway.engines.base import Engine, HostedEngine
from rolltap.gateway.episodes.auto_assign import Claim
from rolltap.gateway.episodes.cache import Episodes, LiveEpisode, require_own
from rolltap.gateway.episodes.history import History, continues, is_needed, message_count, trail
from rolltap.gateway.prompts.base import Answer, Prompt, Source
from rolltap.gateway.prompts.completions import text_of
from rolltap.gateway.prompts.hosted_source import HostedSource
from rolltap.gateway.prompts.normalise import (
    purpose_of,
    require_known_distribution,
    resolve_sampling,
    with_previous,
    without_billing_line,
)
from rolltap.gateway.prompts.token_source import SampledSource
from rolltap.gateway.recall.hooks import MemoryHooks, visit_of
from rolltap.gateway.routing import RouteModel
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.types import ContextOverflow, Delta, Event, Finished, Request, RequestError, Started
from rolltap.traces.store.writer import RecordError
from rolltap.traces.types import CALLER_HEADER, Call, Episode, MemoryGrant, Recall, Sampling, now

Send = Callable[[Event], Awaitable[None]]
"""Hands an event to the client, and waits while the client is behind. Raises ConnectionError if it has gone."""


class Gateway:
    def __init__(self, model: str, codec: Codec | None, engine: Engine | HostedEngine, episodes: Episodes) -> None:
        self.model = model
        self.codec = codec
        self.engine = engine
        self.episodes = episodes
        self.head: Head | None = None  # None: this engine takes none
        self.memory: MemoryHooks | None = None
        self.routes: dict[str, RouteModel] = {}  # by the model name that asks for each
        self.source: Source  # the policy's
        if isinstance(engine, HostedEngine):
            self.source = HostedSource(engine)
        else:
            assert codec
            self.source = SampledSource(codec, engine)

    def remembering(self) -> MemoryHooks:
        if not self.memory:
            raise RequestError("not_found", "this gateway has no memory: start it with --memory FILE")
        return self.memory

    def source_for(self, request: Request) -> Source:
        route = self.routes.get(request.model)
        return route.source if route else self.source

    def prepared(self, request: Request) -> Request:
        """Take out what no prompt may hold. Secrets are masked before tokenising, so that no ids spell them."""
        request, mask = without_billing_line(request), self.episodes.mask
        if mask and self.codec and isinstance(request.prompt, tuple):
            text = text_of(request.prompt, self.codec)
            if mask.apply(text) != text:
                raise RequestError("invalid", "these token ids spell a secret. Send the prompt as text", "prompt")
        return mask.apply(request)

    async def call(self, request: Request, episode_id: str | None, send: Send) -> None:
        request = self.prepared(request)
        hashes = trail(request.messages)
        if not (episode_id or request.previous) and hashes:
            retried = self.episodes.unnamed.of_retry((request.namespace, hashes[-1]), request.repeated)
            if retried and await self._has_namespace(retried, request.namespace):
                episode_id = retried
        async with self._episode_of(request, hashes, episode_id) as (found, claim):
            episode_id = found or self.episodes.start_unnamed()
            async with self.episodes.use(episode_id, create=True) as episode:
                await self._call_in(episode, request, hashes, claim, send)

    async def _call_in(
        self, episode: LiveEpisode, request: Request, hashes: list[str], claim: Claim | None, send: Send
    ) -> None:
        episode_id = episode.row.episode_id
        await self.episodes.require_open(episode)
        if request.caller_id and not episode.history.holding(request.caller_id):
            raise RequestError("invalid", f"{CALLER_HEADER} names no call of episode {episode_id}")
        if request.namespace:
            await self.episodes.bind(episode, request.namespace)
        task = asyncio.current_task()
        assert task
        episode.calling.add(task)
        try:
            await self._answer(*_whole(request, hashes, episode), episode, claim, send)
        except asyncio.CancelledError:
            if episode.row.status == "open":
                raise
            task.uncancel()
            raise RequestError("ended", f"episode {episode_id} has ended") from None
        finally:
            episode.calling.discard(task)

    async def count(self, request: Request, episode_id: str | None) -> int:
        """The tokens in the prompt that `call` would build. Nothing is recorded."""
        request = self.prepared(request)
        hashes = trail(request.messages)
        async with self._episode_of(request, hashes, episode_id) as (found, _):
            episode_id = found  # a count holds no claim while it works
        if not episode_id:
            return await self._count(request, hashes, Episode(episode_id=""), History())
        async with self.episodes.use(episode_id, create=True) as episode:
            return await self._count(*_whole(request, hashes, episode), episode.row, episode.history)

    async def _count(self, request: Request, hashes: Sequence[str], episode: Episode, history: History) -> int:
        if request.namespace:
            require_own(
                episode := replace(episode, memory=episode.memory or MemoryGrant(request.namespace)), request.namespace
            )
        draft, source = self.draft(request, episode), self.source_for(request)
        history = history.of_route(draft.route)
        if episode.memory:
            with suppress(ContextOverflow):
                plain = await source.prompt(draft, request, hashes, history)
                request, _ = await self._recalled(request, hashes, draft, plain, episode, history, trial=True)
        return await source.count(draft, request, hashes, history)

    @asynccontextmanager
    async def _episode_of(
        self, request: Request, hashes: Sequence[str], named: str | None
    ) -> AsyncIterator[tuple[str | None, Claim | None]]:
        """Find the episode that a request names, or else the one whose reply it continues, and claim that reply."""
        if named:
            yield named, None
            return
        if request.previous:
            async with self.episodes.use(request.previous.episode_id, create=True) as episode:
                if episode.row.memory:
                    require_own(episode.row, request.namespace or "")
            yield request.previous.episode_id, None
            return
        if request.prompt is not None and self.codec:
            claim = self.episodes.unnamed.of_text(text_of(request.prompt, self.codec), request)
        else:
            claim = await self.episodes.unnamed.of_replies(request, hashes)
        try:
            if claim and await self._has_namespace(claim.episode_id, request.namespace):
                yield claim.episode_id, claim
            else:
                yield None, None
        finally:
            if claim:
                claim.release()

    async def _has_namespace(self, episode_id: str, namespace: str | None) -> bool:
        """An episode that has used no memory yet may take any."""
        if not self.memory:
            return True
        async with self.episodes.use(episode_id, create=True) as episode:
            return not episode.row.memory or episode.row.memory.namespace == namespace

    async def _prompt(
        self, request: Request, hashes: Sequence[str], episode: LiveEpisode
    ) -> tuple[Request, Prompt, str]:
        """With the hash of its history. A request also tells which earlier replies arrived, and that is recorded."""
        draft, source = self.draft(request, episode.row), self.source_for(request)
        history = episode.history.of_route(draft.route)
        prompt = await source.prompt(draft, request, hashes, history)
        asked = history.asked(prompt.draft)
        if lost := self.episodes.never_arrived(episode, asked, draft, request.repeated):
            await self.episodes.record(
                episode, [replace(history.ids.restored(call), status="undelivered") for call in lost]
            )
            prompt = await source.prompt(draft, request, hashes, history)
        parent = history.calls.get(prompt.draft.parent_id or "")
        if parent and parent.status == "undelivered" and continues(prompt.draft):
            await self.episodes.record(episode, [replace(history.ids.restored(parent), status="delivered")])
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
        build = partial(self.source_for(request).prompt, draft, hashes=hashes, history=history)
        max_tokens = (episode.sampling and episode.sampling.max_tokens) or request.sampling.max_tokens
        return await self.memory.recalled(visit, request, plain, history, build, max_tokens, trial)

    async def _answer(
        self, request: Request, hashes: Sequence[str], episode: LiveEpisode, claim: Claim | None, send: Send
    ) -> None:
        if request.model not in self.routes and not isinstance(self.engine, HostedEngine):
            require_known_distribution(request, episode.row.sampling, self.engine)
        # Calls in flight together must not draw the same numbers, so this is settled before any wait.
        place = len(episode.history.calls) + ((len(episode.calling) - 1) << 32)
        request, prompt, asked = await self._prompt(request, hashes, episode)
        source = self.source_for(request)
        answers = [source.answer(request, choice) for choice in self._choices(request, prompt, episode, place)]
        draft, delivered = prompt.draft, False
        unsent = [Started(draft.episode_id, draft.call_id, draft.prompt_tokens)]
        last_heard = time.monotonic()

        async def relay(choice: int, answer: Answer) -> None:
            nonlocal last_heard
            async with aclosing(answer.parts()) as stream:
                async for parts in stream:
                    last_heard = time.monotonic()
                    if unsent:
                        await send(unsent.pop())
                    for part in parts:
                        await send(Delta(choice, part))

        def rows(**facts: object) -> list[Call]:
            calls = [replace(answer.row(), recorded_at=now()) for answer in answers]
            return [replace(call, history_hash=trail([call.reply], asked)[0], **facts) for call in calls]

        try:
            await all_or_none([relay(choice, answer) for choice, answer in enumerate(answers)])
            finished = rows()
            if self.memory and (visit := visit_of(episode.row)):
                observed = await self.memory.observed(visit, self.episodes.mask.apply(finished[0]), episode.history)
                finished[0] = replace(finished[0], memory=observed.memory)
            await self.episodes.require_open(episode)
            await self.episodes.record(episode, finished)
            if request.prompt is not None and self.codec:
                self.episodes.unnamed.note_text(text_of(request.prompt, self.codec), finished)
            await send(Finished(tuple(finished)))
            delivered = True
        except (asyncio.CancelledError, ConnectionError):
            episode.silences[draft.call_id] = time.monotonic() - last_heard
            with suppress(RecordError):  # the writer has logged it, and there is no client to tell
                await self.episodes.record(episode, rows(status="undelivered"))
            raise
        except Exception as error:
            refusal = error if isinstance(error, RequestError) else RequestError("failed", describe(error))
            failed = refusal.kind in ("failed", "busy")  # any other is the request's doing, and voids no episode
            if draft.route and refusal.kind != "context":  # only the conversation's length can be the policy's doing
                failed = True
                refusal = RequestError(refusal.kind, self.episodes.mask.apply(f"route {draft.route}: {refusal}"))
            if failed and is_needed(draft):
                episode.history.of_route(draft.route).unanswered[asked] = str(refusal)
            if failed or not unsent:
                with suppress(RecordError):
                    status = "failed" if failed else "undelivered"
                    await self.episodes.record(episode, rows(status=status, error=str(refusal)))
            raise refusal from None if refusal is error else error
        finally:
            self.episodes.unnamed.note_attempt((request.namespace, asked), draft.episode_id, delivered)
            if claim:
                claim.settle(delivered)

    def draft(self, request: Request, episode: Episode) -> Call:
        route = self.routes.get(request.model)
        return Call(
            call_id=secrets.token_hex(8),
            episode_id=episode.episode_id,
            caller_id=request.caller_id,
            purpose="side" if route else purpose_of(request, episode.side_calls),
            route=route.name if route else None,
            ignored=request.ignored,
            dialect=request.dialect,
            model=route.model if route else self.model,
            requested_model=request.model,
            template_options=request.template_options,
            requested_sampling=request.sampling,
        )

    def _choices(self, request: Request, prompt: Prompt, episode: LiveEpisode, place: int) -> list[Prompt]:
        drafts = [prompt.draft, *(further_choice(prompt) for _ in range(1, request.n))]
        samplings = [self._sampling(request, episode, place, choice) for choice in range(request.n)]
        return [
            Prompt(replace(draft, sampling=self.source_for(request).completed(sampling, prompt)), prompt.ids)
            for draft, sampling in zip(drafts, samplings, strict=True)
        ]

    def _sampling(self, request: Request, episode: LiveEpisode, place: int, choice: int) -> Sampling:
        """Settle one choice's settings. The run's are for the policy alone."""
        if route := self.routes.get(request.model):
            return resolve_sampling(route.sampling(request.sampling), run=None, place=0, choice=choice)
        return resolve_sampling(request.sampling, episode.row.sampling, place, choice)


def further_choice(prompt: Prompt) -> Call:
    """A draft that shares the first choice's prompt."""
    first = prompt.draft
    sibling = replace(first, call_id=secrets.token_hex(8), parent_id=first.call_id, new_chain="choice")
    sibling = replace(sibling, shared_tokens=len(prompt.ids), prompt_ids=(), tools=None, added=(), caller_id=None)
    sibling = replace(sibling, memory=first.memory and replace(first.memory, records=(), message=None))
    return replace(sibling, shared_messages=message_count(first), messages=())


def with_earlier_messages(request: Request, episode: LiveEpisode) -> Request:
    """Add the messages of the earlier response that it names, whether the policy gave that or a route."""
    history = episode.history.holding(request.previous.call_id) if request.previous else None
    return with_previous(request, episode.row.episode_id, history or episode.history)


def _whole(request: Request, hashes: list[str], episode: LiveEpisode) -> tuple[Request, list[str]]:
    whole = with_earlier_messages(request, episode)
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
