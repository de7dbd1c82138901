"""On long conversations: how much of a question's evidence reaches the prompt, and how well a reader then answers."""

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rolltap.core.figures import Table, Tables, gain, rate
from rolltap.memory.api import over
from rolltap.memory.bench.baselines import BM25, PLAIN, rankings
from rolltap.memory.bench.conversations import Conversation, OpenQuestion, Said
from rolltap.memory.bench.reader import Reader, dialogue
from rolltap.memory.consolidation.passages import passages
from rolltap.memory.episodes import observe, recall
from rolltap.memory.recall.claim_filter import asks_general_knowledge
from rolltap.memory.recall.prompt_block import block, estimate
from rolltap.memory.recall.question import question as read_question
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import LATEST
from rolltap.memory.types import EpisodeMemory, Record
from rolltap.traces.types import Message

NONE = "no memory"
OURS = "rolltap"


class Shown(NamedTuple):
    block: str
    records: list[Record]

    def share_of(self, evidence: Sequence[Said]) -> float:
        """Give the share of the evidence that is shown. A message of several passages counts by their share."""
        texts = {record.text for record in self.records}
        shares = []
        for said in evidence:
            parts = passages(said.text)
            shares.append(sum(part in texts for part in parts) / len(parts))
        return sum(shares) / len(shares)


class Trial(NamedTuple):
    question: OpenQuestion
    shown: dict[str, Shown]  # by way
    withheld: bool


def remember(memory_file: MemoryFile, namespace: str, messages: Sequence[Said]) -> float:
    """Store messages as the gateway would, each session as an episode. Returns the CPU seconds of dreaming."""
    for said in messages:
        episode = EpisodeMemory(namespace=namespace, episode_id=str(said.session))
        if said.role == "assistant":
            observe(memory_file, episode, said=[], reply=said.text, at=said.at.timestamp())
        else:
            observe(memory_file, episode, said=[Message(said.role, said.text)], reply="", at=said.at.timestamp())
    _ = memory_file.models  # loading them is no part of dreaming
    started = time.process_time()
    over(memory_file).dream(namespace)
    return time.process_time() - started


def shown_by_rolltap(memory_file: MemoryFile, namespace: str, ask: str) -> Shown:
    episode = EpisodeMemory(namespace=namespace, episode_id="", writes=False)
    recalled = recall(memory_file, episode, ask, known=(), count=estimate, trial=True)
    records = memory_file.namespace(namespace).get(recalled.records)
    return Shown(recalled.text, [records[key] for key in recalled.records])


def is_withheld(memory_file: MemoryFile, namespace: str, ask: str) -> bool:
    """Whether rolltap takes the question for one of general knowledge, and so shows it no conversation."""
    return asks_general_knowledge(
        memory_file, memory_file.namespace(namespace), read_question(memory_file, ask), LATEST
    )


def trials(memory_file: MemoryFile, namespace: str, conversation: Conversation) -> list[Trial]:
    """Fill a block in each way. All get the same passages, the same form and the same budget."""
    records = [
        Record(id=0, text=text, state="current", at=said.at, kind="message", role=said.role)
        for said in conversation.messages
        for text in passages(said.text)
    ]
    asks = [question.ask for question in conversation.questions]
    ranked = rankings(memory_file, [record.text for record in records], asks)
    found = []
    for number, question in enumerate(conversation.questions):
        shown = {NONE: Shown("", [])}
        for way, orders in ranked.items():
            best_first = (records[index] for index in orders[number])
            shown[way] = Shown(*block(best_first, memory_file.settings.budget_tokens, estimate))
        shown[OURS] = shown_by_rolltap(memory_file, namespace, question.ask)
        found.append(Trial(question, shown, is_withheld(memory_file, namespace, question.ask)))
    return found


def measure(
    memory_file: MemoryFile, reader: Reader, conversations: Sequence[Conversation], progress: Callable[[str], None]
) -> Tables:
    asked = [conversation for conversation in conversations if conversation.questions]
    done: list[Trial] = []
    seconds = 0.0
    for number, conversation in enumerate(asked, 1):
        progress(f"conversation {number} of {len(asked)}")
        seconds += remember(memory_file, f"conversation-{number}", conversation.messages)
        done += trials(memory_file, f"conversation-{number}", conversation)
    turns = sum(len(conversation.messages) for conversation in asked)
    counts = {
        "turns": turns,
        "CPU seconds of dreaming a turn": round(seconds / turns, 3) if turns else None,
        "questions": len(done),
        "taken for general knowledge": sum(trial.withheld for trial in done),
        "left out, with no answer or evidence": sum(conversation.left_out for conversation in conversations),
    }
    shares = {
        way: [trial.shown[way].share_of(trial.question.evidence) for trial in done] for way in (BM25, PLAIN, OURS)
    }
    tables: Tables = {"Conversations": {"all": dict(counts)}, "Evidence in the block": _by_kind(done, shares)}

    if sample := reader.sample(done):
        scores = {}
        for way in (NONE, BM25, PLAIN, OURS):
            progress(f"the reader answers with {way}")
            replies = reader.answers([dialogue(trial.shown[way].block + trial.question.ask) for trial in sample])
            scores[way] = [f1(reply.text, trial.question.answer) for trial, reply in zip(sample, replies, strict=True)]
        tables["The answers' F1"] = _by_kind(sample, scores)
    return tables


def f1(reply: str, answer: str) -> float:
    """Score a reply by the words that it shares with the answer, as SQuAD does."""
    replied, expected = _words(reply), _words(answer)
    shared = (replied & expected).total()
    return 2 * shared / (replied.total() + expected.total()) if shared else 0.0


def _words(text: str) -> Counter[str]:
    return Counter(word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the"))


def _by_kind(done: Sequence[Trial], values: dict[str, list[float]]) -> Table:
    columns = {"all": list(range(len(done)))}
    for index, trial in enumerate(done):
        columns.setdefault(trial.question.kind, []).append(index)

    def of(way: str, column: str) -> list[float]:
        return [values[way][index] for index in columns[column]]

    table: Table = {way: {column: rate(of(way, column)) for column in columns} for way in values}
    for way in (BM25, PLAIN):
        table[f"{OURS} less {way}"] = {column: gain(of(OURS, column), of(way, column)) for column in columns}
    return table
