"""Mem0 on the cases of `rolltap memory bench`, with the same embedder, reader, prompt form and marking.

Usage: answers.py URL [CASES], where the reader is served at URL.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peer import mem0
from rolltap.core.figures import Table, rate
from rolltap.memory.bench.cases import CASES, Case, read_cases, time_of
from rolltap.memory.bench.facts import TOP_K
from rolltap.memory.bench.reader import Reader, dialogue
from rolltap.memory.bench.run import progress, show
from rolltap.memory.models.encoder import Encoder
from rolltap.memory.recall.prompt_block import block, estimate
from rolltap.memory.settings import EMBEDDER
from rolltap.memory.types import Record


def extracts(memory: Any, case: Case) -> bool:
    """Whether its own way, in which a model draws facts from each turn, stores anything with this model."""
    try:
        for turn in case.history[:3]:
            memory.add(dialogue(turn.user, turn.assistant), user_id="trial")
    except Exception as error:
        progress(f"extraction failed: {str(error)[:300]}")
    return bool(memory.get_all(filters={"user_id": "trial"})["results"])


def found(memory: Any, user: str, ask: str) -> list[Record]:
    """A record's id is its turn."""
    rows = memory.search(ask, top_k=TOP_K, filters={"user_id": user})["results"]
    said = [(row["metadata"]["turn"], row["memory"], row.get("role") or "user") for row in rows]
    return [Record(id=at, text=text, state="current", at=time_of(at), kind="fact", role=by) for at, text, by in said]


def main(url: str, path: str | Path = CASES) -> None:
    cases, reader = read_cases([Path(path)]).own, Reader(url, "reader", 32)
    marks = dict[str, list[tuple[bool, bool, bool]]]()
    with TemporaryDirectory() as folder:
        memory = mem0(Path(folder), Encoder(EMBEDDER), url)
        progress(f"infer={(infer := extracts(memory, cases[0]))}")
        for number, case in enumerate(cases):
            for at, turn in enumerate(case.history):
                memory.add(
                    dialogue(turn.user, turn.assistant), user_id=f"u{number}", metadata={"turn": at}, infer=infer
                )
            hits = [found(memory, f"u{number}", question.ask) for question in case.questions]
            asked = zip(hits, case.questions, strict=True)
            replies = reader.answers([dialogue(block(own, 1 << 20, estimate)[0] + q.ask) for own, q in asked])
            for question, own, reply in zip(case.questions, hits, replies, strict=True):
                first = question.is_told_by([record for record in own if record.role == "user"][:1])
                marks.setdefault(question.kind, []).append(
                    (first, question.is_answered(reply.text), question.is_misled(reply.text))
                )
    columns = "ranks first", "right", "misled"
    table: Table = {
        kind: dict(zip(columns, map(rate, zip(*own, strict=True)), strict=True)) for kind, own in sorted(marks.items())
    }
    show({"Mem0": table})


if __name__ == "__main__":
    main(*sys.argv[1:])
