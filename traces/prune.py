"""Choose the episodes to delete, sparing those that an agent or a verifier may still be at work on."""

from typing import NamedTuple

from rolltap.traces.dataset import OLDEST_FIRST, Dataset
from rolltap.traces.errors import RolltapError
from rolltap.traces.filters import Filter
from rolltap.traces.neighbours import has_writers
from rolltap.traces.parquet import hiding_rows
from rolltap.traces.types import now

BUSY_SECONDS = 600


class Choice(NamedTuple):
    episode_ids: list[str]
    calls: int
    busy: list[str]  # they match, and are spared


def choose(dataset: Dataset, chosen: Filter) -> Choice:
    """An episode that is named by its id is never spared."""
    if (damaged := hiding_rows(dataset.problems)) and chosen != Filter(episode=chosen.episode):
        raise RolltapError(
            f"nothing is deleted: {min(damaged)} is damaged, and without its rows a filter could choose wrongly. "
            "Mend or remove it, or name the episodes by --episode alone"
        )
    careful = chosen.episode is None and has_writers(dataset.folder / "journal")
    busy = "? AND epoch(updated_at) > ? AND (status = 'open' OR (tier IS NULL AND status <> 'error'))"
    select = f"SELECT episode_id, calls, {busy} AS busy FROM chosen {OLDEST_FIRST}"
    rows = dataset.query(select, chosen, careful, now().timestamp() - BUSY_SECONDS)
    going = [row for row in rows if not row["busy"]]
    spared = [row["episode_id"] for row in rows if row["busy"]]
    return Choice([row["episode_id"] for row in going], sum(row["calls"] for row in going), spared)
