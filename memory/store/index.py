"""Find a namespace's records by meaning and by words.

A record has a vector for its whole text, and then one for each sentence if it has several. The vectors of the
namespaces last used are held in RAM, and their scan is approximate.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rolltap.memory.store.database import AMONG, listed
from rolltap.memory.store.namespace import LATEST, Namespace, Vector
from rolltap.memory.types import Snapshot

SHORTLIST = 1536  # among more vectors than this, their signs choose those that are compared in full
COMMON = 500  # a word in more records than this tells none apart
FAMILIAR = 12  # a name in so many records is part of the user's life
RARE = 3  # a word in no more records than this, such as a name, leads from one of them to the others

_MAX_WORDS = 24
_SHOWN = np.iinfo(np.int64).max
_BATCH = 4096
# Among few records these can look rare, above all the words that only questions have.
_STOP_WORDS = frozenset(
    """about am an and any are as at be been by can could did do does for from had has have he her his how if in is it
    its me of on or she should so that the their them there they this to was were what when where which who whom
    whose why will with would you your""".split()  # noqa: SIM905
)


class Index:
    """The vectors, in RAM. It follows `standings`, so it also sees what other processes write. Hold the file's lock."""

    def __init__(self, namespace: Namespace, width: int) -> None:
        self._namespace = namespace
        self._version = 0
        self.size = 0  # in vectors
        self._ids = np.zeros(0, np.int64)  # of each vector's record, rising
        self._hidden_at = np.zeros(0, np.int64)  # the version at which it was merged. 0: erased
        self._vectors = np.zeros((0, width), np.float16)
        self._signs = np.zeros((-(-width // 64), 0), np.uint64)

    def sync(self) -> None:
        db, query = self._namespace.db, "SELECT version, record, state, merged FROM standings WHERE space = ?"
        while rows := db.run(
            f"{query} AND version > ? ORDER BY 1 LIMIT ?", self._namespace.number, self._version, _BATCH
        ):
            last = int(self._ids[self.size - 1]) if self.size else 0
            new = listed({record for _, record, _, _ in rows if record > last})
            self._append(db.run(f"SELECT id, vector FROM records WHERE id {AMONG} ORDER BY id", new))
            for version, record, state, merged in rows:
                own = self._places(record)
                if state == "erased":
                    self._hidden_at[own] = self._vectors[own] = self._signs[:, own] = 0
                else:
                    self._hidden_at[own] = np.minimum(self._hidden_at[own], version) if merged else _SHOWN
            self._version = rows[-1][0]

    def nearest(self, vector: Vector, count: int, snapshot: Snapshot = LATEST) -> dict[int, float]:
        """Find the records that have the closest vectors. Returns each one's highest cosine, highest first."""
        shown = self._shown(snapshot)
        if len(shown) > SHORTLIST:
            apart = np.where(shown, np.uint16(0), np.uint16(30_000))
            for column, signs in zip(self._signs, self._signs_of(vector[None])[:, 0], strict=True):
                apart += np.bitwise_count(column[: len(shown)] ^ signs)
            edge = np.partition(apart, SHORTLIST)[SHORTLIST]  # ten times as fast as argpartition
            places = np.flatnonzero(apart <= edge)
            places = places[shown[places]]
        else:
            places = np.flatnonzero(shown)
        cosines = self._cosines(places, vector)
        found: dict[int, float] = {}
        for at in np.argsort(-cosines, kind="stable"):
            if len(found) == count:
                break
            found.setdefault(int(self._ids[places[at]]), float(cosines[at]))
        return found

    def cosines(self, ids: Sequence[int], vector: Vector) -> dict[int, float]:
        """Compare records with a vector: halfway between the cosine of the whole text and that of its closest part."""
        found = {}
        for key in ids:
            cosines = np.einsum("ij,j->i", self._vectors[self._places(key)].astype(np.float32), vector)
            if len(cosines):
                found[key] = float(cosines[0] + cosines.max()) / 2
        return found

    def vector(self, record_id: int) -> Vector:
        """Give the vector of a record's whole text. It is zero if the record has been erased."""
        return np.asarray(self._vectors[self._places(record_id)][:1].sum(axis=0), np.float32)

    def word_shares(self, query: str, snapshot: Snapshot = LATEST) -> dict[int, float]:
        """Give the share of the query's words that each record holds, with the rarer ones weighing more.

        FTS5's own rank would count words over all namespaces, and over what was written after a snapshot.
        """
        end = self._end(snapshot)
        starts_a_record = np.diff(self._ids[:end], prepend=0) > 0
        records = int(np.count_nonzero(self._hidden_at[:end][starts_a_record]))
        weights = defaultdict[int, float](float)
        total = 0.0
        for word in _words(query)[-_MAX_WORDS:]:
            keys = self._holding(word, COMMON + 1, snapshot)
            if len(keys) > COMMON:
                continue
            weight = math.log(1 + (max(0, records - len(keys)) + 0.5) / (len(keys) + 0.5))  # as in BM25
            total += weight
            for key in keys:
                weights[key] += weight
        return {key: weight / total for key, weight in weights.items()}

    def is_familiar(self, word: str, snapshot: Snapshot = LATEST) -> bool:
        return len(self._holding(word, FAMILIAR, snapshot)) == FAMILIAR

    def leads(self, text: str, query: str, snapshot: Snapshot = LATEST) -> set[int]:
        """The records that hold a rare word which the text has and the query has not."""
        asked = set(_words(query))
        words = [word for word in _words(text) if word not in asked][-_MAX_WORDS:]
        return {key for word in words if len(keys := self._holding(word, RARE + 1, snapshot)) <= RARE for key in keys}

    def _holding(self, word: str, limit: int, snapshot: Snapshot) -> list[int]:
        first, last = self._namespace.word_row(0), self._namespace.word_row(snapshot.last_record)
        query = "SELECT rowid - ?2 FROM words WHERE words MATCH ?1 AND rowid BETWEEN ?2 AND ?3 LIMIT ?4"
        return self._namespace.db.column(query, f'"{word}"', first, last, limit)

    def _places(self, record_id: int) -> slice:
        ids = self._ids[: self.size]
        return slice(ids.searchsorted(record_id), ids.searchsorted(record_id, "right"))

    def _end(self, snapshot: Snapshot) -> int:
        return int(np.searchsorted(self._ids[: self.size], snapshot.last_record, "right"))

    def _shown(self, snapshot: Snapshot) -> NDArray[np.bool]:
        return self._hidden_at[: self._end(snapshot)] > snapshot.version

    def _cosines(self, places: NDArray[np.intp], vector: Vector) -> Vector:
        import torch  # which widens halves four times as fast as numpy

        # Not `@`, whose BLAS threads would fight torch's for the cores.
        return np.asarray(np.einsum("ij,j->i", torch.from_numpy(self._vectors[places]).float().numpy(), vector))

    def _signs_of(self, vectors: NDArray[np.floating]) -> NDArray[np.uint64]:
        bits = np.pad(vectors > 0, ((0, 0), (0, -vectors.shape[1] % 64)))
        return np.packbits(bits, axis=1).view(np.uint64).T

    def _append(self, rows: Sequence[tuple[int, bytes]]) -> None:
        if not rows:
            return
        width = self._vectors.shape[1]
        vectors = np.frombuffer(b"".join(data for _, data in rows), "<f2").reshape(-1, width)
        ids = np.repeat([key for key, _ in rows], [len(data) // (width * vectors.itemsize) for _, data in rows])
        start, end = self.size, self.size + len(ids)
        if (more := end - len(self._ids)) > 0:
            more += end // 4
            self._ids, self._hidden_at = np.pad(self._ids, (0, more)), np.pad(self._hidden_at, (0, more))
            self._vectors = np.pad(self._vectors, ((0, more), (0, 0)))
            self._signs = np.pad(self._signs, ((0, 0), (0, more)))
        self._ids[start:end] = ids
        self._hidden_at[start:end] = _SHOWN
        self._vectors[start:end] = vectors
        self._signs[:, start:end] = self._signs_of(vectors)
        self.size = end


def _words(text: str) -> list[str]:
    """List the words that can tell records apart, shortest first."""
    words = dict.fromkeys(re.findall(r"[^\W_]{2,64}", text.lower()))
    return sorted((word for word in words if word not in _STOP_WORDS), key=len)
