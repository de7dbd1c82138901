"""Watch a trace folder, and give each episode when there is news of it."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter
from rolltap.traces.store.parquet import records

PAUSE_SECONDS = 0.5
# A rollout's episode will soon end and be scored. Any other may stay open for ever, so each of its calls is news.
_NEWS = "(group_id IS NULL OR tier IS NOT NULL OR status = 'error')"


def follow(dataset: Dataset, chosen: Filter, last: int) -> Iterator[list[dict[str, Any]]]:
    """Yield rows of `summary` for ever: the last few at first, and then those that have changed since."""
    database = dataset.catalog.database
    first = True
    database.run("CREATE OR REPLACE TABLE told AS SELECT episode_id, updated_at, calls FROM summary LIMIT 0")
    while True:
        dataset.prepare(chosen)
        select = "SELECT episode_id, updated_at, calls FROM chosen ANTI JOIN told USING (episode_id, updated_at, calls)"
        changed = dataset.table(f"{select} WHERE {_NEWS} ORDER BY updated_at", chosen)
        rows = []
        if len(changed):
            with database.holding("changed", changed):
                database.run("DELETE FROM told WHERE episode_id IN (SELECT episode_id FROM changed)")
                database.run("INSERT INTO told FROM changed")
            start = max(0, len(changed) - last) if first else 0
            keys = changed["episode_id"].slice(start).to_pylist()
            rows = records(dataset.summary(replace(chosen, episode=tuple(keys))))
        yield sorted(rows, key=lambda row: row["updated_at"])
        first = False
        time.sleep(PAUSE_SECONDS)
