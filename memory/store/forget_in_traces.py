"""Find the traced episodes that hold what memory erases."""

from pathlib import Path
from typing import Any, NamedTuple

from rolltap.memory.store.phrases import Phrases
from rolltap.memory.types import Erased
from rolltap.traces.query.filters import Filter


class Traced(NamedTuple):
    episode_ids: list[str]
    unreadable: dict[Path, str]  # damaged files, which may hold more


def episodes_holding(folder: Path, namespace: str, erased: Erased, text: str | None) -> Traced:
    """Find the episodes that said it, were shown it, or hold it as whole words. None is of another namespace.

    A `text` may be a common word, so it counts only in the namespace's own episodes. Without one, the erased records'
    whole texts are sought, also in episodes that used no memory.
    """
    from rolltap.traces.query.dataset import Dataset
    from rolltap.traces.query.search import Search
    from rolltap.traces.store.parquet import hiding_rows

    phrases = Phrases([text] if text else erased.texts)

    def matching(strings: Any) -> list[int]:
        return [place for place, string in enumerate(strings.to_pylist()) if phrases.found_in(string)]

    with Dataset(folder) as dataset:
        found, _ = Search(dataset.catalog, matching, in_ids=False).advance(deadline=None)
        found.update(erased.episode_ids)
        episode_ids = []
        for trace in dataset.traces(Filter(episode=tuple(found)), ids=False):
            episode = trace.episode
            if episode.memory:
                counts = episode.memory.namespace == namespace
            else:
                counts = not text or episode.episode_id in erased.episode_ids
            if counts:
                episode_ids.append(episode.episode_id)
        return Traced(sorted(episode_ids), hiding_rows(dataset.problems))
