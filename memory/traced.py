"""Find the traced episodes that still hold what memory has erased."""

from pathlib import Path

from rolltap.memory.types import Erased, storable
from rolltap.traces.filters import Filter

SEARCHED = 64  # texts, each of which takes a pass over the traces


def unsearched(erased: Erased, text: str | None) -> int:
    return 0 if text else max(0, len(erased.texts) - SEARCHED)


def episodes_holding(folder: Path, namespace: str, erased: Erased, text: str | None) -> list[str]:
    """Those that said it or were shown it, and those in which a search finds it, but none of another namespace."""
    from rolltap.traces.dataset import Dataset

    found = set(erased.episode_ids)
    with Dataset(folder) as dataset:
        for sought in [storable(text)] if text else erased.texts[:SEARCHED]:
            dataset.prepare(chosen := Filter(search=sought))
            found.update(row["episode_id"] for row in dataset.query("SELECT episode_id FROM chosen", chosen))
        episodes = [trace.episode for trace in dataset.reader.read(sorted(found), ids=False)]
    return sorted(e.episode_id for e in episodes if not e.memory or e.memory.namespace == namespace)
