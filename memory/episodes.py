"""What memory does for an episode: recall for a call, keep what was said, and learn from the reward."""

import hashlib
import time
from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from rolltap.memory import bandit
from rolltap.memory.consolidation.dreaming import steps
from rolltap.memory.consolidation.lessons import embedded_part, lesson_text
from rolltap.memory.recall.claim_filter import asks_general_knowledge
from rolltap.memory.recall.prompt_block import Count, block
from rolltap.memory.recall.question import question
from rolltap.memory.recall.scoring import Hit
from rolltap.memory.recall.selection import Selector
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import LATEST, Namespace
from rolltap.memory.types import MAX_TEXT, STATEMENTS, Action, EpisodeMemory, Event, Record, Snapshot, storable
from rolltap.traces.rewards import PASS_MARK
from rolltap.traces.types import Message

DREAM_STEPS, DREAM_SECONDS = 32, 10  # that a call, or a new group, waits for at most
REST_SECONDS = 60
SHELVED_AMONG = 8  # of the best hits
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
    conversation: str = "",
) -> Recalled:
    """Recall for the user's `text`. The prompt already holds the `known` records, and the `conversation` so far.

    A trial leaves no mark.
    """
    snapshot, namespace = snapshot_of(memory_file, episode), memory_file.namespace(episode.namespace)
    version = None if snapshot is LATEST else snapshot.version
    asked = question(memory_file, _bounded(text))
    selector = Selector(
        memory_file,
        namespace,
        asked,
        snapshot,
        conversation=f"{conversation}\n{text}",
        general_knowledge=asks_general_knowledge(memory_file, namespace, asked, snapshot),
    )
    hits = selector.relevant()
    if not hits:
        return Recalled(snapshot=version, fault=next(iter(asked.faults), None))
    situation = bandit.situation(hits, asked.view, leads_on=bool(selector.leads(hits[0].record)))
    strategy = memory_file.settings.strategy
    with namespace.db.unsynced():  # under its lock, a group's first choice is noted before its second is made
        action = bandit.choose(namespace, episode, situation) if strategy == "controller" else strategy
        if strategy == "controller" and not trial:
            choice = bandit.note_choice(namespace, episode, situation, action)
    if action in ("dream", "shelve") and episode.writes and not trial:
        if action == "dream":
            _dream_briefly(memory_file, namespace)
        else:
            _shelve(namespace, hits[:SHELVED_AMONG])
        hits = selector.relevant()
    fresh = [record for record in selector.chosen(hits, action) if record.id not in known]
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
    memory_file: MemoryFile, episode: EpisodeMemory, said: Sequence[Message], reply: str, at: float | None = None
) -> None:
    """Keep a call's new messages, and its reply. It needs no model, so that no call waits for one."""
    namespace = memory_file.namespace(episode.namespace, create=True)
    now = time.time()
    blank = Event(role="user", text="", at=at or now, expires=memory_file.expiry(now), episode_id=episode.episode_id)
    with namespace.db.writing():
        for message in said:
            if text := _bounded(message.content):
                namespace.queue(namespace.add_event(replace(blank, role=message.role, text=text)))

        # Of a task's replies, only the lesson is kept, since it says whether they worked.
        reply = _bounded(reply)
        if not reply or episode.task_id or namespace.is_forgotten(episode.episode_id):
            return
        latest = "id = (SELECT max(id) FROM events WHERE space = ? AND episode = ?) AND role != 'assistant'"
        for asked in namespace.events(latest, namespace.number, episode.episode_id):  # tool calls may lie between
            namespace.queue(namespace.add_event(replace(blank, role="assistant", text=reply, answers=asked.id)))


def learn(
    memory_file: MemoryFile, episode: EpisodeMemory, reward: float, task: str, replies: Sequence[Message]
) -> None:
    """Teach the controller, and keep the episode as its task's lesson unless an earlier one did better."""
    namespace, now = memory_file.namespace(episode.namespace, create=True), time.time()
    text = lesson_text(task, replies)
    vectors = memory_file.models.embed_passage(embedded_part("lesson", text))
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
            lesson = namespace.add_record("lesson", text, vectors, source, task=key, reward=reward)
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
    with memory_file.turn(namespace):
        if (began := time.monotonic()) < memory_file.behind_until:
            return
        for step in islice(steps(memory_file, namespace), DREAM_STEPS):
            step()
            if time.monotonic() - began > DREAM_SECONDS:
                memory_file.behind_until = time.monotonic() + REST_SECONDS
                return


def _shelve(namespace: Namespace, hits: Sequence[Hit]) -> None:
    """Set aside the lessons and replies that go with failure. What someone said outright is never shelved."""
    history = "SELECT count(*), total(reward < ?) FROM uses JOIN outcomes USING (space, episode) WHERE record = ?"
    with namespace.db.writing():
        for record in namespace.get(hit.record.id for hit in hits if hit.record.kind not in STATEMENTS).values():
            used, failed = namespace.db.run(history, PASS_MARK, record.id)[0]
            if used >= SHELVE_AFTER and 3 * failed >= 2 * used and not record.shelved:
                namespace.stand(replace(record, shelved=True))
