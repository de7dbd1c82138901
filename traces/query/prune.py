"""Choose the episodes to delete, sparing those that an agent or a verifier may still be at work on."""

from typing import Any, NamedTuple

from rolltap.core.errors import RolltapError
from rolltap.traces.query.dataset import OLDEST_FIRST, Dataset
from rolltap.traces.query.filters import Filter
from rolltap.traces.store.other_writers import has_writers
from rolltap.traces.store.parquet import hiding_rows
from rolltap.traces.types import now

BUSY_SECONDS = 600
SHOWN = ("episode_id", "task_id", "phase", "status", "calls", "reward", "updated_at")


class Choice(NamedTuple):
    rows: list[dict[str, Any]]  # of the episodes that would go, oldest first, with the columns in SHOWN
    busy: list[str]  # they match, and are spared

    @property
    def episode_ids(self) -> list[str]:
        return [row["episode_id"] for row in self.rows]

    @property
    def calls(self) -> int:
        return sum(row["calls"] for row in self.rows)

    def among(self, shown: "Choice") -> "Choice":
        """Keep only the episodes that an earlier choice had too."""
        episode_ids = set(shown.episode_ids)
        return Choice([row for row in self.rows if row["episode_id"] in episode_ids], self.busy)


def choose(dataset: Dataset, chosen: Filter) -> Choice:
    """Choose what a filter would delete. An episode that is named by its id is never spared."""
    unread = hiding_rows(dataset.problems)
    if unread and chosen != Filter(episode=chosen.episode):
        path = min(unread)
        raise RolltapError(
            f"nothing is deleted: {path}: {unread[path]}. Without that file a filter could choose wrongly, "
            "so see to it first, or name the episodes by --episode alone"
        )
    careful = chosen.episode is None and has_writers(dataset.folder / "journal")
    busy = "? AND epoch(updated_at) > ? AND (status = 'open' OR (tier IS NULL AND status <> 'error'))"
    select = f"SELECT {', '.join(SHOWN)}, {busy} AS busy FROM chosen {OLDEST_FIRST}"
    rows = dataset.query(select, chosen, careful, now().timestamp() - BUSY_SECONDS)
    going = [row for row in rows if not row["busy"]]
    spared = [row["episode_id"] for row in rows if row["busy"]]
    return Choice(going, spared)
