"""What memory does for an episode: recall for a call, keep what was said, and learn from the reward."""

import hashlib
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from rolltap.core.chat_client import NoReply
from rolltap.memory import bandit
from rolltap.memory.consolidation.dreaming import steps
from rolltap.memory.consolidation.lessons import embedded_part, lesson_text
from rolltap.memory.recall.claim_filter import is_hearsay, without_echo
from rolltap.memory.recall.prompt_block import Count, block
from rolltap.memory.recall.search import Hit, Question, leads, question, search
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import LATEST, Namespace
from rolltap.memory.types import MAX_TEXT, STATEMENTS, Action, EpisodeMemory, Event, Record, Snapshot, storable
from rolltap.traces.rewards import PASS_MARK
from rolltap.traces.types import Message

FLOOR = 0.25  # the score below which a record is not recalled
MARGIN = {1: 0.0, 2: 0.1, 4: 0.15, 8: 1.0}  # by depth: how far behind the best a record may be
DREAM_STEPS, DREAM_SECONDS = 32, 10  # that a call, or a new group, waits for at most
REST_SECONDS = 60
SHELVE_AFTER = 3  # scored episodes that were shown a record, if two thirds of them failed


class Recalled(NamedTuple):
    text: str = ""
    records: tuple[int, ...] = ()
    action: Action | None = None
    snapshot: int | None = None
    fault: str | None = None


def snapshot_of(memory_file: MemoryFile, episode: EpisodeMemory) -> Snapshot:
    """A group's is taken when its first episode opens, and outlives a restart."""
    if episode.group_id is None:
        return LATEST
    namespace = memory_file.namespace(episode.namespace, create=True)
    key, query = (namespace.number, episode.group_id), "SELECT version, last_record FROM snapshots WHERE space = ?"
    while not (rows := namespace.db.run(f"{query} AND group_id = ?", *key)):
        with memory_file.turn(namespace):
            if not namespace.db.run(f"{query} AND group_id = ?", *key):
                _dream_briefly(memory_file, namespace)
                now = namespace.now()
                namespace.db.run(
                    "INSERT OR IGNORE INTO snapshots VALUES (?, ?, ?, ?)", *key, now.version, now.last_record
                )
    return Snapshot(*rows[0])


def recall(
    memory_file: MemoryFile,
    episode: EpisodeMemory,
    text: str,
    known: Collection[int],
    count: Count,
    trial: bool = False,
) -> Recalled:
    """`known` are the records that the prompt already holds. A trial leaves no mark."""
    snapshot, namespace = snapshot_of(memory_file, episode), memory_file.namespace(episode.namespace)
    version = None if snapshot is LATEST else snapshot.version
    asked = question(memory_file, _bounded(text))
    if not (hits := _relevant(memory_file, namespace, asked, snapshot)):
        return Recalled(snapshot=version, fault=next(iter(asked.faults), None))
    further = [r for r in leads(memory_file, namespace, asked, hits[0].record, snapshot) if not is_hearsay(r, asked)]
    situation, strategy = bandit.situation(hits, asked.view, bool(further)), memory_file.settings.strategy
    with namespace.db.unsynced():  # under its lock, a group's first choice is noted before its second is made
        action = bandit.choose(namespace, episode, situation) if strategy == "controller" else strategy
        if strategy == "controller" and not trial:
            choice = bandit.note_choice(namespace, episode, situation, action)
    if action in ("dream", "shelve") and episode.writes and not trial:
        _dream_briefly(memory_file, namespace) if action == "dream" else _shelve(namespace, hits)
        hits = _relevant(memory_file, namespace, asked, snapshot)
    chosen = _chosen(memory_file, namespace, asked, hits, further, action, snapshot)
    fresh = [r for r in chosen if r.id not in known and not (r.kind in STATEMENTS and r.text in text)]
    fresh = [own for r in fresh if (own := without_echo(memory_file, r, asked))]
    quoted, shown = block(fresh, memory_file.settings.budget_tokens, count)
    if shown and not trial:
        with namespace.db.unsynced(), namespace.db.writing():  # storing the reply syncs this
            if len(namespace.get(record.id for record in shown)) < len(shown):  # one was erased meanwhile
                return Recalled(action=action, snapshot=version)
            for record in shown:
                namespace.db.run(
                    "INSERT OR IGNORE INTO uses VALUES (?, ?, ?)", namespace.number, episode.episode_id, record.id
                )
            if strategy == "controller":
                bandit.note_tokens(namespace, choice, count(quoted))
    return Recalled(quoted, tuple(record.id for record in shown), action, version, next(iter(asked.faults), None))


def observe(
    memory_file: MemoryFile, episode: EpisodeMemory, said: Sequence[str], reply: str, at: float | None = None
) -> None:
    """Keep the user's new messages, and the reply. It needs no model, so that no call waits for one."""
    namespace, now = memory_file.namespace(episode.namespace, create=True), time.time()
    event = Event(role="user", text="", at=at or now, expires=memory_file.expiry(now), episode_id=episode.episode_id)
    with namespace.db.writing():
        last = None
        for text in filter(None, map(_bounded, said)):
            namespace.assign("draw", last := namespace.add_event(replace(event, text=text)))
        if not (reply := _bounded(reply)) or namespace.is_forgotten(episode.episode_id):
            return
        answer = replace(event, role="assistant", text=reply, answers=last)
        latest = "id = (SELECT max(id) FROM events WHERE space = ? AND episode = ?) AND role = 'user'"
        if last:
            namespace.add_event(answer)
        elif waiting := namespace.events(
            latest, namespace.number, episode.episode_id
        ):  # tool calls came between the two
            namespace.assign("draw", namespace.add_event(replace(answer, answers=waiting[0].id)))


def learn(
    memory_file: MemoryFile, episode: EpisodeMemory, reward: float, task: str, replies: Sequence[Message]
) -> None:
    """Teach the controller, and keep the episode as its task's lesson unless an earlier one did better."""
    namespace, now = memory_file.namespace(episode.namespace, create=True), time.time()
    text = lesson_text(task, replies)
    vector = memory_file.models.embed([embedded_part("lesson", text)])[0]
    key = episode.task_id or hashlib.sha256(task.encode(errors="replace")).hexdigest()
    source = Event(role="assistant", text="", at=now, expires=memory_file.expiry(now), episode_id=episode.episode_id)
    with namespace.db.writing():
        outcome_key = namespace.number, episode.episode_id
        earlier = namespace.db.value("SELECT reward FROM outcomes WHERE space = ? AND episode = ?", *outcome_key)
        if earlier == reward:
            return
        namespace.db.run("REPLACE INTO outcomes VALUES (?, ?, ?)", *outcome_key, reward)
        bandit.learn(namespace, episode.episode_id, reward, earlier)
        for outdated in namespace.get(namespace.ids("episode = ? AND kind = 'lesson'", episode.episode_id)).values():
            _withdraw(namespace, outdated)
        rivals = [r for r in namespace.get(namespace.ids("task = ?", key)).values() if not (r.successor or r.shelved)]
        best = all((rival.reward or 0) < reward for rival in rivals)
        if best and task.strip() and not namespace.is_forgotten(episode.episode_id):
            lesson = namespace.add_record("lesson", text, vector, source, task=key, reward=reward)
            for rival in rivals:
                namespace.stand(replace(rival, state="superseded", successor=lesson, merged=True))


def _withdraw(namespace: Namespace, lesson: Record) -> None:
    """Its score has changed. It is shelved and not erased, since a group's snapshot may hold it."""
    namespace.stand(replace(lesson, shelved=True))
    for beaten in namespace.predecessors([lesson.id]):
        state = beaten.state if lesson.successor else "current"
        namespace.stand(replace(beaten, state=state, successor=lesson.successor, merged=bool(lesson.successor)))


def _bounded(text: str) -> str:
    return storable(text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT // 2 - 1]}\n{text[-MAX_TEXT // 2 :]}")


def _dream_briefly(memory_file: MemoryFile, namespace: Namespace) -> None:
    """Once that has run out of time, the backlog is left to idle dreaming for a while, or every group would wait."""
    with memory_file.turn(namespace), suppress(NoReply):  # a chat judge's. What waits for it stays queued
        if (began := time.monotonic()) < memory_file.behind_until:
            return
        for step in islice(steps(memory_file, namespace), DREAM_STEPS):
            step()
            if time.monotonic() - began > DREAM_SECONDS:
                memory_file.behind_until = time.monotonic() + REST_SECONDS
                return


def _relevant(memory_file: MemoryFile, namespace: Namespace, asked: Question, snapshot: Snapshot) -> list[Hit]:
    hits = (hit for hit in search(memory_file, namespace, asked, 8, snapshot) if hit.fits and hit.score >= FLOOR)
    return [hit for hit in hits if not is_hearsay(hit.record, asked)]


def _chosen(
    memory_file: MemoryFile,
    namespace: Namespace,
    asked: Question,
    hits: list[Hit],
    further: list[Record],
    action: Action,
    snapshot: Snapshot,
) -> list[Record]:
    if action == "nothing" or not hits:
        return []
    if action == "plan":
        return [hit.record for hit in hits if (hit.record.reward or 0) >= PASS_MARK][:1]
    if action == "again":
        if not further:
            wider = question(memory_file, f"{asked.text} {hits[0].record.text}", asked.view)._replace(
                general=asked.general
            )
            further = [hit.record for hit in _relevant(memory_file, namespace, wider, snapshot)]
        return list(dict.fromkeys([hits[0].record, *further]))[:3]
    depth = int(action.removeprefix("recall_")) if action.startswith("recall_") else 4
    return [hit.record for hit in hits[:depth] if hit.score >= hits[0].score - MARGIN[depth]]


def _shelve(namespace: Namespace, hits: Sequence[Hit]) -> None:
    """Set aside the lessons and summaries that go with failure. What someone said outright is never shelved."""
    history = "SELECT count(*), total(reward < ?) FROM uses JOIN outcomes USING (space, episode) WHERE record = ?"
    with namespace.db.writing():
        for record in namespace.get(hit.record.id for hit in hits if hit.record.kind not in STATEMENTS).values():
            used, failed = namespace.db.run(history, PASS_MARK, record.id)[0]
            if used >= SHELVE_AFTER and 3 * failed >= 2 * used and not record.shelved:
                namespace.stand(replace(record, shelved=True))
