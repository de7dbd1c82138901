"""`rolltap.Traces`: a trace folder from Python."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from rolltap.core.errors import RolltapError
from rolltap.traces.conversation import missing_call
from rolltap.traces.query.dataset import EVERY, Dataset
from rolltap.traces.query.filters import Filter, for_training, read_filter
from rolltap.traces.query.sql import run_sql
from rolltap.traces.samples import samples
from rolltap.traces.store.parquet import TABLES, schema
from rolltap.traces.types import Sample


class Traces:
    """Reads a trace folder as it is at each call, even while gateways write to it. Use it from one thread at a time.

    `**filters` are the command line's, with underscores: `task="shell/*", min_reward=1`.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        """Open a trace folder, or a run's folder."""
        self._dataset = Dataset(Path(folder))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._dataset.close()

    @property
    def problems(self) -> dict[Path, str]:
        """The damaged or foreign files met so far, and what is wrong with each. The rest was read."""
        return dict(self._dataset.problems)

    def summary(self, **filters: Any) -> Any:
        """Return a pyarrow.Table with one row for each episode, oldest first."""
        return self._dataset.summary(self._prepared(filters))

    def table(self, name: str, columns: Sequence[str] | None = None, **filters: Any) -> Any:
        """Return a pyarrow.Table with the latest version of each row, oldest first."""
        if name not in TABLES:
            raise RolltapError(f"{name!r} is not one of {', '.join(TABLES)}")
        known = schema(name).names
        columns = columns or known
        for column in columns:
            if column not in known:
                raise RolltapError(f"{name} has no column {column!r}. It has {', '.join(known)}")
        quoted = ", ".join(f'"{column}"' for column in columns)
        select = f"SELECT {quoted} FROM {name}"
        if read_filter(filters) == EVERY:
            return run_sql(self._dataset, f"{select} ORDER BY recorded_at")
        chosen = self._dataset.table("SELECT episode_id FROM chosen", self._prepared(filters))
        return run_sql(self._dataset, f"{select} WHERE episode_id IN (FROM chosen) ORDER BY recorded_at", chosen=chosen)

    def sql(self, query: str) -> Any:
        """Run a query and return a pyarrow.Table. It sees the tables by their folders' names, and `summary`."""
        return run_sql(self._dataset, query)

    def samples(self, **filters: Any) -> Iterator[Sample]:
        """Give one for each chain that has token ids: `episode_id`, `input_ids`, `loss_mask` and `logprobs`.

        Evaluation episodes give none, unless `evaluation="include"` or their `phase` asks for them.
        """
        traces = self._dataset.traces(for_training(self._prepared(filters)))
        return (sample for trace in traces if not missing_call(trace) for sample in samples(trace))

    def _prepared(self, filters: dict[str, Any]) -> Filter:
        chosen = read_filter(filters)
        self._dataset.prepare(chosen)
        return chosen
