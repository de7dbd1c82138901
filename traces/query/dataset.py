"""Choose episodes of a trace folder by a filter, and read them a few at a time."""

import time
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from rolltap.traces.failures.groups import Group
from rolltap.traces.failures.rules import diagnose
from rolltap.traces.query.batching import BATCH_BYTES, batches
from rolltap.traces.query.catalog import Catalog
from rolltap.traces.query.filters import Filter, conditions
from rolltap.traces.query.grouping import Grouping
from rolltap.traces.query.search import Search, containing
from rolltap.traces.rewards import has_failed
from rolltap.traces.store.parquet import hiding_rows, records
from rolltap.traces.store.reader import TraceReader, trace_folder
from rolltap.traces.types import Trace

EVERY = Filter()
SUMMARY_COLUMNS = "* EXCLUDE (failure, failure_call, failure_evidence, symptoms, stored_bytes)"
OLDEST_FIRST = "ORDER BY started_at, episode_id"
PHASE_IS_KNOWN = "episode_id IN (SELECT episode_id FROM episodes)"
SEARCHES = 32  # whose progress is kept


class Dataset:
    """For one thread at a time. Queries see the folder as of the last `prepare`."""

    def __init__(self, folder: Path, use_index: bool = True) -> None:
        self.folder = trace_folder(folder)
        self.catalog = Catalog(self.folder, use_index)
        self.reader = TraceReader(self.folder, self.catalog)
        self.problems = self.catalog.problems
        self._database = self.catalog.database
        self.grouping = Grouping(self._database)
        self._searches: dict[str, Search] = {}  # by text, least recently used first
        self._database.run("CREATE TABLE found (text VARCHAR, episode_id VARCHAR)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with closing(self._database):
            self.save_index()

    def save_index(self) -> None:
        """Save what has been read and classified, if it is enough to shorten the next opening of the folder."""
        self.catalog.save()

    def prepare(self, chosen: Filter = EVERY, seconds: float | None = None, classify: bool = False) -> float:
        """Catch up with the folder, then search and classify as the filter needs. Returns the share of work left.

        `classify` also groups the failures, which takes all of the folder's, so that a group is the same under every
        filter. With `seconds` it stops at about that time, and the next call resumes from there.
        """
        deadline = None if seconds is None else time.monotonic() + seconds
        left = self.catalog.refresh(seconds)
        needs_groups = classify or chosen.failure_group
        if left and (chosen.search or chosen.failure or needs_groups):
            return 1
        if chosen.search:
            left = self._search(chosen.search, deadline)
        if not left and needs_groups:
            left = self.classify(EVERY, deadline)
            if not left:
                self.grouping.update()
        elif not left and chosen.failure:
            left = self.classify(replace(chosen, failure=None), deadline)
        return left

    def classify(self, chosen: Filter, deadline: float | None = None) -> float:
        """Run the failure rules on new and changed failed episodes, newest first. Returns the share that is left."""
        select = "SELECT episode_id, stored_bytes, count(*) OVER () AS waiting FROM chosen"
        limit = "" if deadline is None else "LIMIT 2000"
        rows = self.query(f"{select} WHERE failed AND failure IS NULL ORDER BY started_at DESC {limit}", chosen)
        done = 0
        for batch in batches(rows, BATCH_BYTES if deadline is None else BATCH_BYTES // 2):
            self._classify([row["episode_id"] for row in batch])
            done += len(batch)
            if deadline is not None and time.monotonic() > deadline:
                break
        if not rows or done == rows[0]["waiting"]:
            return 0
        [total] = self.query("SELECT count(*) AS n FROM chosen WHERE failed", chosen)
        return float((rows[0]["waiting"] - done) / total["n"])

    def groups_of(self, episode_ids: Collection[str]) -> dict[str, Group]:
        """Give the groups of those episodes that were failures when the folder's were last grouped."""
        select = "SELECT episode_id, failure_group FROM chosen JOIN grouped USING (symptoms)"
        rows = self.query(select, Filter(episode=tuple(episode_ids)))
        return {row["episode_id"]: self.grouping.groups[row["failure_group"]] for row in rows}

    def table(self, select: str, chosen: Filter = EVERY, *values: object) -> Any:
        """Run SQL that sees the filter's episodes as `chosen`. It may start with a comma and further common tables."""
        tests = conditions(chosen)
        if chosen.search:
            tests.append(("episode_id IN (SELECT episode_id FROM found WHERE text = ?)", [chosen.search]))
        if chosen.failure:
            tests.append(("failure = ?", [chosen.failure]))
        if chosen.failure_group:
            tests.append(("symptoms IN (SELECT symptoms FROM grouped WHERE failure_group = ?)", [chosen.failure_group]))
        if chosen.evaluation == "exclude" and hiding_rows(self.problems):
            tests.append((PHASE_IS_KNOWN, []))
        where = " AND ".join(f"({sql})" for sql, _ in tests) or "true"
        query = f"WITH chosen AS NOT MATERIALIZED (SELECT * FROM summary WHERE {where}) {select}"
        filter_values = [value for _, parameters in tests for value in parameters]
        return self._database.table(query, *filter_values, *values)

    def query(self, select: str, chosen: Filter = EVERY, *values: object) -> list[dict[str, Any]]:
        return records(self.table(select, chosen, *values))

    def summary(self, chosen: Filter = EVERY) -> Any:
        return self.table(f"SELECT {SUMMARY_COLUMNS} FROM chosen {OLDEST_FIRST}", chosen)

    def traces(self, chosen: Filter = EVERY, ids: bool = True) -> Iterator[Trace]:
        """Yield the chosen episodes, oldest first. With `ids` off, calls may lack their token ids."""
        data = self.table(f"SELECT episode_id, stored_bytes FROM chosen {OLDEST_FIRST}", chosen)
        for batch in batches(row for part in data.to_batches(4096) for row in part.to_pylist()):
            yield from self.reader.read([row["episode_id"] for row in batch], ids)

    def find(self, start: str | None) -> Trace:
        """Find an episode as `TraceReader.find` does, but without reading every file."""
        select = "SELECT episode_id FROM chosen WHERE starts_with(episode_id, ?) ORDER BY started_at"
        return self.reader.find(start, self.table(select, EVERY, start or "")["episode_id"].to_pylist())

    def _search(self, text: str, deadline: float | None) -> float:
        """Advance the search for a text. Each keeps its own progress, so that several can take turns."""
        search = self._searches.pop(text, None) or Search(self.catalog, containing(text))
        self._searches[text] = search
        if len(self._searches) > SEARCHES:
            oldest = next(iter(self._searches))
            del self._searches[oldest]
            self._database.run("DELETE FROM found WHERE text = ?", oldest)
        found, left = search.advance(deadline)
        self._database.run("DELETE FROM found WHERE text = ?", text)
        self._database.run("INSERT INTO found SELECT ?, unnest(?::VARCHAR[])", text, [*found])
        return left

    def _classify(self, keys: list[str]) -> None:
        """Store each episode's first failure and symptoms, until the catalog sums the episode up again."""
        rows = []
        for trace in filter(has_failed, self.reader.read(keys, ids=False)):
            failure, symptoms = diagnose(trace)
            rows.append(
                {
                    "episode_id": trace.episode.episode_id,
                    "failure": failure.kind,
                    "failure_call": failure.call_id,
                    "failure_evidence": failure.evidence,
                    "symptoms": msgspec.json.encode(symptoms).decode(),
                }
            )
        self.catalog.annotate(rows)
