"""Assign a request to its episode: the one that it names, the one whose reply it continues, or a new one."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from rolltap.gateway.episodes.auto_assign import Claim
from rolltap.gateway.episodes.cache import Episodes, LiveEpisode, require_own
from rolltap.gateway.episodes.history import prefix_hashes
from rolltap.gateway.prompts.completions import text_of
from rolltap.gateway.prompts.normalise import with_previous
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.types import Request, RequestError
from rolltap.traces.types import CALLER_HEADER, Episode


class Assignment(NamedTuple):
    episode: LiveEpisode
    request: Request  # with the messages of the earlier response that it names, if any
    hashes: Sequence[str]  # the prefix hashes of those messages
    claim: Claim | None  # on the reply that it continues, if it named no episode


@dataclass
class Assigner:
    episodes: Episodes
    codec: Codec | None
    has_memory: bool

    @asynccontextmanager
    async def for_call(self, request: Request, episode_id: str | None) -> AsyncIterator[Assignment]:
        """Assign a call to an open episode. If the episode ends meanwhile, the block is cancelled with an error."""
        hashes = prefix_hashes(request.messages)
        if hashes and not (episode_id or request.previous):
            retried = self.episodes.unnamed.of_retry((request.namespace, hashes[-1]), request.repeated)
            if retried and await self._may_use_namespace(retried, request.namespace):
                episode_id = retried

        async with self._find(request, hashes, episode_id) as (found, claim):
            episode_id = found or self.episodes.start_unnamed()
            async with self.episodes.use(episode_id, create=True) as episode:
                if claim and episode.writing:  # the disk shows a reply before it is synced, and the history after
                    await asyncio.wait(episode.writing)
                await self.episodes.require_open(episode)
                if request.caller_id and not episode.history.holding(request.caller_id):
                    raise RequestError("invalid", f"{CALLER_HEADER} names no call of episode {episode_id}")
                if request.namespace:
                    await self.episodes.bind(episode, request.namespace)
                with _in_flight(episode):
                    yield _assignment(episode, request, hashes, claim)

    @asynccontextmanager
    async def for_count(self, request: Request, episode_id: str | None) -> AsyncIterator[Assignment]:
        """Find the episode that a call would join, but claim no reply and start no episode."""
        hashes = prefix_hashes(request.messages)
        async with self._find(request, hashes, episode_id) as (found, _):
            episode_id = found
        if not episode_id:
            yield Assignment(LiveEpisode(Episode(episode_id=""), writer_mark=None), request, hashes, claim=None)
            return
        async with self.episodes.use(episode_id, create=True) as episode:
            yield _assignment(episode, request, hashes, claim=None)

    @asynccontextmanager
    async def _find(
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
            if claim and await self._may_use_namespace(claim.episode_id, request.namespace):
                yield claim.episode_id, claim
            else:
                yield None, None
        finally:
            if claim:
                claim.release()

    async def _may_use_namespace(self, episode_id: str, namespace: str | None) -> bool:
        """Whether the episode has this memory namespace, or none yet."""
        if not self.has_memory:
            return True
        async with self.episodes.use(episode_id, create=True) as episode:
            return not episode.row.memory or episode.row.memory.namespace == namespace


def with_earlier_messages(request: Request, episode: LiveEpisode) -> Request:
    """Add the messages of the earlier response that the request names, whether the policy gave that or a route."""
    history = episode.history.holding(request.previous.call_id) if request.previous else None
    return with_previous(request, episode.row.episode_id, history or episode.history)


def _assignment(episode: LiveEpisode, request: Request, hashes: Sequence[str], claim: Claim | None) -> Assignment:
    if request.previous:
        request = with_earlier_messages(request, episode)
        hashes = prefix_hashes(request.messages)
    return Assignment(episode, request, hashes, claim)


@contextmanager
def _in_flight(episode: LiveEpisode) -> Iterator[None]:
    """List the current task among those that the episode's end cancels, and report such a cancellation as an error."""
    task = asyncio.current_task()
    assert task
    episode.calling.add(task)
    try:
        yield
    except asyncio.CancelledError:
        if episode.row.status == "open":
            raise
        task.uncancel()
        raise RequestError("ended", f"episode {episode.row.episode_id} has ended") from None
    finally:
        episode.calling.discard(task)
