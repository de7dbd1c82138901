"""Time recall among 100,000 records of one namespace, beside Mem0. Each time includes embedding the query.

Memory's two models must be cached.
"""

import json
import random
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from figures import record
from peer import mem0
from rolltap.memory.api import over
from rolltap.memory.episodes import recall
from rolltap.memory.recall.prompt_block import estimate
from rolltap.memory.settings import MemorySettings
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Vector
from rolltap.memory.types import EpisodeMemory, Event

RECORDS, QUERIES, PEER_QUERIES, WRITES = 100_000, 1000, 40, 40
VECTORS = Path("build/memory-vectors.npy")  # they take minutes to make
NAMES = """Ada Bram Cleo Dev Esme Finn Gita Hans Iris Joao Kira Leif Mona Nils Opal Pia Quinn Ravi Sana Teo Uma Vik Wren
Xia Yara Zeno Aldo Bea Cyrus Dina Eli Faye Gus Hana Ivo Juno Kofi Lena Milo Nia Omar Petra Rex Suki Tam Ugo Vida Wim"""


def workload() -> tuple[list[str], list[str]]:
    """The statements that the judge was fitted on, each in the mouths of many people; and questions about them."""
    lines = [json.loads(line) for line in Path(__file__).with_name("statements.jsonl").read_text().splitlines()]

    def under(*keys: str) -> list[str]:
        return sorted({text for line in lines for key in keys for text in line.get(key, ())})

    draw, said = random.Random(0), under("old", "change", "new", "beside", "together")
    texts = draw.sample([f"{name}: {text}" for name, text in product(NAMES.split(), said)], RECORDS)
    return texts, draw.choices(under("now", "past"), k=QUERIES)


def timed(name: str, work: Callable[[str], object], texts: Sequence[str]) -> dict[str, float]:
    times = []
    for text in texts:
        began = time.perf_counter()
        work(text)
        times.append(1000 * (time.perf_counter() - began))
    return {f"memory.{name}_ms.p{rank}": float(np.percentile(times, rank)) for rank in (50, 95)}


def ours(memory_file: MemoryFile, texts: list[str], vectors: Vector, queries: list[str]) -> dict[str, float]:
    memory, namespace, event = (
        over(memory_file),
        memory_file.namespace("all", create=True),
        Event(role="user", text="", at=0),
    )
    with namespace.db.writing():
        ids = np.array([namespace.add_record("fact", *row, event) for row in zip(texts, vectors, strict=True)])

    def for_a_call(text: str) -> None:
        recall(memory_file, EpisodeMemory(namespace="all", episode_id=uuid.uuid4().hex), text, (), estimate)

    figures = {"memory.first_search_ms": max(timed("", lambda text: memory.search("all", text), ["Hello."]).values())}
    figures |= timed("search", lambda text: memory.search("all", text), queries)
    figures |= timed("recall", for_a_call, queries)
    asked = memory_file.models.embed(queries)
    with memory_file.index(namespace) as index:
        found = [set(index.nearest(vector, 5)) for vector in asked]
    exact = [set(ids[np.argpartition(-row, 5)[:5]].tolist()) for row in asked @ vectors.T]
    figures["memory.share_of_exact_top_5"] = float(np.mean([len(a & b) / 5 for a, b in zip(found, exact, strict=True)]))
    figures["memory.file_mb"] = memory_file.db.path.stat().st_size / 1e6
    return figures | timed("write", lambda text: memory.write("all", text.partition(": ")[2]), texts[:WRITES])


def theirs(
    folder: Path, memory_file: MemoryFile, texts: list[str], vectors: Vector, queries: list[str]
) -> dict[str, float]:
    memory = mem0(folder, memory_file.models.embed)
    for start in range(0, RECORDS, 1000):
        rows = [{"data": text, "user_id": "all"} for text in texts[start : start + 1000]]
        memory.vector_store.insert(vectors[start : start + 1000].tolist(), rows, [str(uuid.uuid4()) for _ in rows])

    def search(text: str) -> None:
        assert memory.search(text, top_k=5, filters={"user_id": "all"})["results"]

    search(queries[-1])
    return timed("mem0_search", search, queries[:PEER_QUERIES])


def main() -> None:
    texts, queries = workload()
    with TemporaryDirectory() as folder, closing(MemoryFile(MemorySettings(file=Path(folder, "m.db")))) as memory_file:
        embed = memory_file.models.embed  # before any record is loaded, or all would be embedded again
        if not VECTORS.exists():
            np.save(VECTORS, embed(texts).astype(np.float16))
        vectors = np.load(VECTORS).astype(np.float32)
        record(ours(memory_file, texts, vectors, queries))
        record(theirs(Path(folder), memory_file, texts, vectors, queries))


if __name__ == "__main__":
    main()
