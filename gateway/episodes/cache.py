"""The episodes that a gateway has in memory. Idle ones leave it, and come back from disk."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from rolltap.gateway.episodes.auto_assign import UNNAMED, Unnamed
from rolltap.gateway.episodes.health import StoreHealth
from rolltap.gateway.episodes.history import History, continues
from rolltap.gateway.episodes.residents import MAX_BYTES, Residents
from rolltap.gateway.masking import Mask
from rolltap.gateway.types import RequestError
from rolltap.gateway.workers.worker import Worker
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import RecordError, TraceWriter
from rolltap.traces.types import OVERFLOWED, Assessment, Call, Episode, EpisodeStatus, MemoryGrant, Row, Trace, now

EPISODE_BYTES = 6400  # an episode's fixed share of memory

_ID = re.compile(r"[\w.:@+=-]{1,200}", re.ASCII)


@dataclass
class LiveEpisode:
    row: Episode
    writer_mark: int | None  # from when the episode was last in step with the disk
    history: History = field(default_factory=History)
    on_disk: bool = False
    users: int = 0
    weight_version: int | None = None  # that answers it, where the gateway serves several
    longest_pause: float = 0  # seconds between two of its calls
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)
    calling: set[asyncio.Task[object]] = field(default_factory=set)
    writing: set[asyncio.Future[None]] = field(default_factory=set)  # calls on their way to disk
    silences: dict[str, float] = field(default_factory=dict)  # by abandoned call: seconds since the engine's last token
    upstream_fault: str | None = None  # of its latest request to the upstream
    request_error: str | None = None  # the latest, for an agent that ends without a call
    overflowed: bool = False  # a request was too long, and no task call has been recorded since
    deleted: bool = False  # from the folder. This object has left `Episodes`, and records nothing more

    def add(self, call: Call) -> None:
        last = self.history.last_call()
        if last:
            self.longest_pause = max(self.longest_pause, (call.started_at - last.started_at).total_seconds())
        self.history.add(call)

    def note_upstream_fault(self, fault: str | None) -> None:
        self.upstream_fault = fault


def require_own(episode: Episode, namespace: str) -> None:
    if not episode.memory or episode.memory.namespace != namespace:
        raise RequestError("forbidden", f"episode {episode.episode_id} was not given this memory namespace")


def _outside_failure(episode: LiveEpisode) -> str | None:
    """Say what an engine, a route or the upstream did that makes the episode's outcome no measure of the policy."""
    histories = episode.history.with_routes()
    for history in histories:
        if history.unanswered:
            return next(iter(history.unanswered.values()))
    if episode.row.status not in ("timeout", "crashed"):
        return None
    halfway = now() - (now() - episode.row.started_at) / 2
    for history in histories:
        last = history.last_call()
        if last and last.route and last.status == "undelivered" and last.started_at < halfway:
            return f"route {last.route} kept the agent waiting for most of the episode, and never finished its reply"
    return episode.upstream_fault


def _why_no_call(episode: LiveEpisode) -> str:
    routes = sorted({call.route for call in episode.history.all_calls() if call.route})
    if routes:
        said = f"the agent called only routes ({', '.join(routes)}), and never the policy."
        advice = "Any other model name reaches the policy."
    else:
        said = "the agent made no model call."
        advice = "Does it use the base URL?"
    if episode.request_error:
        return f"{said} The gateway refused it: {episode.request_error}."
    return f"{said} {advice}" if episode.row.status == "done" else said


class Episodes:
    def __init__(
        self, folder: Path, max_bytes: int = MAX_BYTES, mask: Mask | None = None, worker: Worker | None = None
    ) -> None:
        self.folder = folder
        self.mask = mask or Mask()  # every row passes through it
        self.worker = worker or Worker()
        self._writer = TraceWriter(folder, group=self.worker.group)
        self._reader = TraceReader(folder)
        self._live: dict[str, LiveEpisode] = {}
        self._residents = Residents(max_bytes, in_use=lambda episode_id: self._live[episode_id].users > 0)
        self._started = now()
        self.unnamed = Unnamed(self._reader)
        self.health = StoreHealth(folder, self._reader)

    def __len__(self) -> int:
        return len(self._live)

    async def close(self) -> None:
        await self._writer.close()

    async def create(self, row: Episode) -> None:
        row = self.mask.apply(row)
        await self._writer.append([row])
        self._live[row.episode_id] = LiveEpisode(row, self._writer.mark(), on_disk=True)
        self._settle(self._live[row.episode_id])

    @asynccontextmanager
    async def use(self, episode_id: str, create: bool = False) -> AsyncIterator[LiveEpisode]:
        """Load an episode, and keep it in memory until the block ends."""
        if not _ID.fullmatch(episode_id):
            raise RequestError(
                "invalid", f"an episode id is 1 to 200 letters, digits or _.:@+=-, not {episode_id[:60]!r}"
            )
        held = self._live.get(episode_id)
        if held and held.on_disk and self._is_behind(held):
            await self._catch_up(held)  # which drops it, if it was deleted
        if episode_id not in self._live:
            self._live[episode_id] = LiveEpisode(Episode(episode_id=episode_id), writer_mark=None)
        episode = self._live[episode_id]
        episode.users += 1
        try:
            if self._is_behind(episode):
                await self._catch_up(episode)
            if not (episode.on_disk or episode.calling or create):
                raise RequestError("not_found", f"there is no episode {episode_id}")
            yield episode
        finally:
            episode.users -= 1
            self._settle(episode)

    def _is_behind(self, episode: LiveEpisode) -> bool:
        return episode.writer_mark is None or self._writer.changed_elsewhere(
            episode.row.episode_id, episode.writer_mark
        )

    async def _catch_up(self, episode: LiveEpisode) -> None:
        """Read the episode from disk: after it was evicted, or after another gateway on this folder has served it."""
        async with episode.loading:
            if not self._is_behind(episode):
                return
            key = episode.row.episode_id
            mark = self._writer.mark()
            was_on_disk = episode.on_disk
            first = next(iter(episode.history.calls), None)
            traces = await asyncio.to_thread(self._reader.read, [key])
            # If it was deleted, another gateway may have begun a new episode under its id.
            stored_ids = (call.call_id for trace in traces for call in trace.calls)
            still_stored = bool(traces) and (first is None or first in stored_ids)
            if was_on_disk and not still_stored:
                self._drop(episode)
            if not traces and key in self._reader.tombstones():
                raise RequestError("busy", f"episode {key} is being deleted. Try again in a minute, or name another")
            for trace in () if episode.deleted else traces:
                episode.on_disk = True
                if episode.row.status == "open":
                    episode.row = trace.episode
                for call in trace.calls:
                    if call.call_id not in episode.history.calls or call.status != "delivered":
                        episode.add(call)
            episode.writer_mark = mark

    async def trace(self, episode: LiveEpisode) -> Trace:
        """Read the episode with its scores and findings, which only the disk holds."""
        found = await asyncio.to_thread(self._reader.read, [episode.row.episode_id])
        return found[0] if found else Trace(episode.row)

    def start_unnamed(self) -> str:
        episode_id = UNNAMED + secrets.token_hex(8)
        self._live[episode_id] = LiveEpisode(Episode(episode_id=episode_id), self._writer.mark())
        return episode_id

    async def note_lost_replies(self, episode: LiveEpisode, request_hash: str, draft: Call, repeated: bool) -> bool:
        """Mark an earlier answer to this request as undelivered if its client never got it. Returns whether it did.

        Either the client says that it is trying again, or that answer was the episode's last before a restart.
        """
        history = episode.history.of_route(draft.route)
        calls = history.unused_answer(request_hash, draft)
        if repeated:
            lost = not history.explains_retry(request_hash)
        else:
            lost = bool(calls) and calls[-1] is history.last_call() and calls[-1].started_at < self._started
        if not (lost and calls):
            return False
        await self.record(episode, [replace(history.ids.restored(call), status="undelivered") for call in calls])
        return True

    async def note_arrived_reply(self, episode: LiveEpisode, draft: Call) -> None:
        """Mark the reply that this call continues as delivered, if it was taken for undelivered."""
        history = episode.history.of_route(draft.route)
        parent = history.calls.get(draft.parent_id or "")
        if parent and parent.status == "undelivered" and continues(draft):
            await self.record(episode, [replace(history.ids.restored(parent), status="delivered")])

    async def require_open(self, episode: LiveEpisode) -> None:
        """Raise if the episode has ended or been deleted, here or by another gateway on this folder."""
        if self._is_behind(episode):
            await self._catch_up(episode)
        if episode.deleted:
            raise RequestError("ended", f"episode {episode.row.episode_id} has been deleted")
        if episode.row.status != "open":
            raise RequestError("ended", f"episode {episode.row.episode_id} has ended")

    async def bind(self, episode: LiveEpisode, namespace: str) -> None:
        """Bind an episode to the first memory namespace that it uses, since its prompts hold that one's records."""
        if not episode.row.memory:
            episode.row = replace(episode.row, memory=MemoryGrant(namespace), recorded_at=now())
            if episode.on_disk or episode.calling:
                await asyncio.shield(self._append(episode, [episode.row]))
        require_own(episode.row, namespace)

    def note_request_error(self, episode_id: str | None, error: RequestError) -> None:
        if episode := self._live.get(episode_id or ""):
            episode.request_error = str(error)
            if error.kind == "context":
                episode.overflowed = True

    async def record(self, episode: LiveEpisode, calls: Sequence[Call]) -> None:
        """Write calls to disk. This finishes even if the caller is cancelled, so that memory and disk agree."""
        if episode.on_disk and self._is_behind(episode):
            return await asyncio.shield(self._record(episode, calls, behind=True))
        await self._record(episode, calls)

    async def _record(self, episode: LiveEpisode, calls: Sequence[Call], behind: bool = False) -> None:
        if behind:
            await self._learn_of_deletion(episode)
        calls = [episode.history.of_route(call.route).placed(self.mask.apply(call)) for call in calls]
        rows: list[Row] = [*calls] if episode.on_disk else [episode.row, *calls]
        written = self._append(episode, rows)
        episode.users += 1
        episode.writing.add(written)

        def remember(done: asyncio.Future[None]) -> None:
            episode.users -= 1
            episode.writing.discard(done)
            if done.exception():
                return
            episode.on_disk = True
            for call in calls:
                episode.add(call)
                history = episode.history.holding(call.call_id)
                if history:
                    self.unnamed.note(call, history.tools_of(call))
                if call.purpose == "task" and call.status == "delivered":
                    episode.overflowed = False

        written.add_done_callback(remember)
        await asyncio.shield(written)

    async def end(self, episode: LiveEpisode, status: EpisodeStatus, detail: str | None) -> None:
        """End an episode. Its calls in flight are cancelled, and recorded as undelivered.

        An episode with no call to the policy, or with a failed one that no retry made good, ends as an error: the
        policy did not get its chance. So does one that a route or the upstream let down.
        """
        before = episode.row
        episode.row = replace(episode.row, status=status, detail=detail)
        try:
            for task in episode.calling:
                task.cancel()
            if episode.calling:
                await asyncio.wait(episode.calling)
            if episode.writing:  # a call that is cancelled while it is being recorded does not wait for the disk
                await asyncio.wait(episode.writing)
            if failure := _outside_failure(episode):
                episode.row = replace(episode.row, status="error", detail=failure)
            elif not episode.history.calls and status != "error":
                detail = " ".join(filter(None, [_why_no_call(episode), detail]))
                episode.row = replace(episode.row, status="error", detail=detail)
            elif episode.overflowed and OVERFLOWED not in (detail or ""):
                episode.row = replace(episode.row, detail=". ".join(filter(None, [OVERFLOWED, detail])))
            episode.row = self.mask.apply(episode.row)
            written = self._append(episode, [episode.row])
        except BaseException:
            episode.row = before
            raise
        try:
            await asyncio.shield(written)  # the row is queued, so it holds even if the caller leaves
        except RecordError:
            episode.row = before
            raise
        episode.on_disk = True
        self.unnamed.note_end(episode.row.episode_id)

    async def assess(self, episode: LiveEpisode, assessment: Assessment) -> None:
        await self._learn_of_deletion(episode)
        await self._append(episode, assessment.rows(episode.row.episode_id))
        for call in assessment.calls:
            episode.history.add(call)

    async def _learn_of_deletion(self, episode: LiveEpisode) -> None:
        with suppress(RequestError):
            if self._is_behind(episode):
                await self._catch_up(episode)

    def _append(self, episode: LiveEpisode, rows: Sequence[Row]) -> asyncio.Future[None]:
        if episode.deleted:
            raise RecordError(f"episode {episode.row.episode_id} has been deleted")
        written = self._writer.append(self.mask.apply(tuple(rows)))
        if not written.done():  # rows that the writer refuses at once say nothing of the disk
            written.add_done_callback(self.health.note_write)
        return written

    def _drop(self, episode: LiveEpisode) -> None:
        episode.deleted = True
        if self._live.get(episode.row.episode_id) is episode:
            del self._live[episode.row.episode_id]
            self._residents.remove(episode.row.episode_id)

    def _settle(self, episode: LiveEpisode) -> None:
        if episode.deleted:
            return
        text = len(episode.row.metadata) + sum(len(rule.phrase or "") for rule in episode.row.side_calls)
        self._residents.note_use(
            episode.row.episode_id,
            size=EPISODE_BYTES + text + episode.history.size,
            ended=episode.row.status != "open",
            longest_pause=episode.longest_pause,
        )
        for episode_id in self._residents.evict():
            del self._live[episode_id]
