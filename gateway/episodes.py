"""The episodes that a gateway has in memory. Idle ones leave it, and come back from disk."""

import asyncio
import re
import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from rolltap.gateway.history import History, marks
from rolltap.gateway.types import Refusal
from rolltap.traces.reader import TraceReader
from rolltap.traces.types import Call, Episode, EpisodeStatus, Message, Row, Score, Trace
from rolltap.traces.writer import TraceWriter

UNNAMED = "auto-"  # the start of the id of an episode whose calls named none
EPISODE_COST = 200  # an episode's fixed share of memory, in tokens
OPEN_ENDS = 20_000
ALIKE = 256  # unnamed episodes with one history that are told apart

_ID = re.compile(r"[\w.:@+=-]{1,200}", re.ASCII)


@dataclass
class LiveEpisode:
    row: Episode
    history: History = field(default_factory=History)
    on_disk: bool = False
    users: int = 0
    cost: int = 0  # as last counted
    calling: set[asyncio.Task[object]] = field(default_factory=set)
    refusal: str | None = None  # the latest, for an agent that ends without a call
    failure: str | None = None  # the engine's or the disk's


@dataclass
class _End:
    """A reply that an unnamed episode gave."""

    episode_id: str
    marks: frozenset[int]
    continued: bool = False


class Episodes:
    def __init__(self, folder: Path, max_tokens: int = 2_000_000) -> None:
        self._writer = TraceWriter(folder)
        self._reader = TraceReader(folder)
        self._max_tokens = max_tokens
        self._cost = 0
        self._live: OrderedDict[str, LiveEpisode] = OrderedDict()  # least recently used first
        self._loading = asyncio.Lock()
        self._open_ends: OrderedDict[str, list[_End]] = OrderedDict()  # by history hash

    def __len__(self) -> int:
        return len(self._live)

    async def close(self) -> None:
        await self._writer.close()

    async def create(self, row: Episode) -> None:
        await self._writer.append([row])
        self._live[row.episode_id] = LiveEpisode(row, on_disk=True)
        self._settle(self._live[row.episode_id])

    @asynccontextmanager
    async def use(self, episode_id: str, create: bool = False) -> AsyncIterator[LiveEpisode]:
        """The episode stays in memory meanwhile."""
        if not _ID.fullmatch(episode_id):
            raise Refusal("invalid", f"an episode id is 1 to 200 letters, digits or _.:@+=-, not {episode_id[:60]!r}")
        if episode_id not in self._live:
            async with self._loading:
                if episode_id not in self._live:
                    stored = await asyncio.to_thread(self._reader.read, [episode_id])
                    self._live[episode_id] = _restored(stored[0]) if stored else _blank(episode_id)
        episode = self._live[episode_id]
        episode.users += 1
        try:
            if not (episode.on_disk or episode.calling or create):
                raise Refusal("not_found", f"there is no episode {episode_id}")
            yield episode
        finally:
            episode.users -= 1
            self._settle(episode)

    async def unnamed(self, replies: Sequence[tuple[str, Message]]) -> str:
        """The unnamed episode that gave the last known of these replies, each with its history's hash, or a new one."""
        if replies:
            last_hash, last = replies[-1]
            if not (ends := self._open_ends.get(last_hash)):
                async with self._loading:
                    ends = await asyncio.to_thread(self._stored_ends, [key for key, _ in replies])
            if ends:
                end = max(reversed(ends), key=lambda end: (len(end.marks & marks(last)), not end.continued))
                end.continued = True
                return end.episode_id
        episode_id = UNNAMED + secrets.token_hex(8)
        self._live[episode_id] = _blank(episode_id)
        return episode_id

    def _stored_ends(self, hashes: list[str]) -> list[_End]:
        ids = [key for key in self._reader.episodes_with_history(set(hashes)) if key.startswith(UNNAMED)][:ALIKE]
        calls = [call for trace in self._reader.read(ids[::-1]) for call in trace.calls]
        known = {call.history_hash for call in calls}
        last = next((key for key in reversed(hashes) if key in known), None)
        return [_End(call.episode_id, marks(call.reply)) for call in calls if call.history_hash == last]

    async def record(self, episode: LiveEpisode, calls: Sequence[Call]) -> None:
        """Once begun, this runs to its end even if the caller is cancelled, so that memory and disk agree."""
        calls = [episode.history.placed(call) for call in calls]
        rows: list[Row] = [*calls] if episode.on_disk else [episode.row, *calls]
        written = self._writer.append(rows)
        episode.users += 1

        def remember(done: asyncio.Future[None]) -> None:
            episode.users -= 1
            if done.exception():
                return
            episode.on_disk = True
            for call in calls:
                episode.history.add(call)
                if call.episode_id.startswith(UNNAMED) and call.status == "delivered":
                    self._open_ends.setdefault(call.history_hash, []).append(_End(call.episode_id, marks(call.reply)))
                    del self._open_ends[call.history_hash][:-ALIKE]
            while len(self._open_ends) > OPEN_ENDS:
                self._open_ends.popitem(last=False)

        written.add_done_callback(remember)
        await asyncio.shield(written)

    async def end(self, episode: LiveEpisode, status: EpisodeStatus, detail: str | None) -> None:
        """Calls in flight are cancelled, and recorded as undelivered.

        An episode with a failed call, or with none, ends as an error: the policy did not get its chance.
        """
        before, episode.row = episode.row, replace(episode.row, status=status, detail=detail)
        try:
            for task in episode.calling:
                task.cancel()
            if episode.calling:
                await asyncio.wait(episode.calling)
            failed = (call.error for call in episode.history.calls.values() if call.status == "failed")
            if failure := episode.failure or next(failed, None):
                episode.row = replace(episode.row, status="error", detail=failure)
            elif not episode.history.calls and status != "error":
                cause = "Does it use the base URL?" if status == "done" else None
                cause = f"The gateway refused it: {episode.refusal}." if episode.refusal else cause
                detail = " ".join(filter(None, ["the agent made no model call.", cause, detail]))
                episode.row = replace(episode.row, status="error", detail=detail)
            await self._writer.append([episode.row])
            episode.on_disk = True
        except BaseException:
            episode.row = before
            raise

    async def score(self, score: Score) -> None:
        await self._writer.append([score])

    def _settle(self, episode: LiveEpisode) -> None:
        cost = EPISODE_COST + episode.history.tokens
        self._cost, episode.cost = self._cost + cost - episode.cost, cost
        self._live.move_to_end(episode.row.episode_id)
        while self._cost > self._max_tokens and (idle := next((e for e in self._live.values() if not e.users), None)):
            self._cost -= self._live.pop(idle.row.episode_id).cost


def _blank(episode_id: str) -> LiveEpisode:
    return LiveEpisode(Episode(episode_id=episode_id))


def _restored(trace: Trace) -> LiveEpisode:
    return LiveEpisode(trace.episode, History(trace.calls), on_disk=True)
