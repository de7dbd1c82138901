"""Plain search over a list of texts, by words or by meaning."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from rolltap.memory.store.file import MemoryFile

BM25 = "BM25"
PLAIN = "plain top-k"


def rankings(memory_file: MemoryFile, texts: Sequence[str], questions: Sequence[str]) -> dict[str, list[list[int]]]:
    """For each way to search and each question, list the texts' indexes, best first."""
    embed = memory_file.models.embed
    cosines = embed(questions) @ embed(texts).T
    return {BM25: _by_bm25(texts, questions), PLAIN: np.argsort(-cosines, kind="stable").tolist()}


def _by_bm25(texts: Sequence[str], questions: Sequence[str]) -> list[list[int]]:
    """Rank with SQLite's BM25, over stemmed words."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE texts USING fts5 (text, tokenize='porter unicode61')")
        db.executemany("INSERT INTO texts (rowid, text) VALUES (?, ?)", enumerate(texts))
        ranked = []
        for question in questions:
            any_word = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question)) or '""'
            rows = db.execute("SELECT rowid FROM texts WHERE texts MATCH ? ORDER BY rank", [any_word])
            ranked.append([index for (index,) in rows])
        return ranked
