"""Score records for a question: by meaning, by shared words, by date, and by what was said next to them."""

import calendar
import re
from typing import NamedTuple

from rolltap.memory.consolidation.passages import only_asks
from rolltap.memory.recall.question import Question
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.types import Record, Snapshot

MEANING = 0.7  # what a cosine of 1 scores
WORDS = 0.3  # what holding all of the question's words scores
DATE = 0.07  # for each of a record's day, month and year that the question names
NEIGHBOUR = 0.6  # how far a record's score rises towards that of the record before or after it
QUESTION = 0.6  # the share of its score that a record keeps if it only asks. Its answer is a neighbour
REPLY = 0.8  # the share of its score that a reply of the assistant keeps
ASKED_BEFORE = 0.8  # the cosine from which a record with a question in it counts as this question

CANDIDATES = 48  # by meaning, and as many by words


class Hit(NamedTuple):
    record: Record
    score: float
    asks: bool = False  # the record is a question, and so answers none


def scored(memory_file: MemoryFile, namespace: Namespace, asked: Question, count: int, snapshot: Snapshot) -> list[Hit]:
    """Give the best records first: `count` at least, if there are so many."""
    with memory_file.index(namespace) as index:
        shares = index.word_shares(asked.text, snapshot)
        by_words = sorted(shares, key=lambda key: (-shares[key], -key))[: count + CANDIDATES]
        by_meaning = index.nearest(asked.vector, count + CANDIDATES, snapshot)
        cosines = index.cosines([*by_meaning, *by_words], asked.vector)
    question_words = set(re.findall(r"[a-z]+|\d+", asked.text.lower()))

    def score(record: Record) -> float:
        meaning = MEANING * cosines.get(record.id, 0)
        words = WORDS * shares.get(record.id, 0)
        total = meaning + words + DATE * _date_matches(record, question_words)
        return total * REPLY if record.kind == "reply" else total

    records = _searchable(namespace.get(cosines, snapshot))
    own_scores = {key: score(record) for key, record in records.items()}
    scores = dict(own_scores)
    for key in sorted(own_scores, key=lambda key: -own_scores[key])[: count + 4]:
        neighbours = _searchable(namespace.get(namespace.neighbours(records[key], snapshot), snapshot))
        with memory_file.index(namespace) as index:
            cosines |= index.cosines(list(neighbours), asked.vector)
        for neighbour in neighbours.values():
            if neighbour.kind == "reply" and "?" not in records[key].text:  # it answers nothing
                continue
            records[neighbour.id] = neighbour
            own = score(neighbour)
            scores[neighbour.id] = max(scores.get(neighbour.id, own), own + NEIGHBOUR * (own_scores[key] - own))

    hits = []
    for key, record in records.items():
        asked_before = "?" in record.text and cosines.get(key, 0) >= ASKED_BEFORE
        asks = record.kind == "message" and (asked_before or only_asks(record.text))
        hits.append(Hit(record, scores[key] * QUESTION if asks else scores[key], asks))
    return sorted(hits, key=lambda hit: (-hit.score, -hit.record.id))


def _searchable(records: dict[int, Record]) -> dict[int, Record]:
    return {key: record for key, record in records.items() if not (record.shelved or record.merged)}


def _date_matches(record: Record, question_words: set[str]) -> int:
    """Count the parts of the record's date that the question names. A day counts only with its month."""
    year = str(record.at.year) in question_words
    month = calendar.month_name[record.at.month].lower() in question_words
    day = month and str(record.at.day) in question_words
    return year + month + day
