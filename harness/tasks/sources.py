"""Read the tasks of one source: a table, a Harbor folder, a Hugging Face data set, or rows from Python."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.content import row_digest
from rolltap.harness.tasks.formats import function_task, reader, task_of
from rolltap.harness.tasks.hub import hub_records
from rolltap.harness.tasks.iterables import Record, Rows, may_be_endless, records_of, take_enough
from rolltap.harness.tasks.rows import Row
from rolltap.harness.tasks.settings import HUB, TaskSettings
from rolltap.traces.errors import RolltapError
from rolltap.traces.tables import read_table

ROWS_TO_FIND_COLUMNS = 20  # of an iterable that may be endless


def read_tasks(settings: TaskSettings, rows: Rows | None = None, *, for_function: bool = False) -> list[Task]:
    """Read the tasks of `rows`, or else of `settings.source`, in their order."""
    path = Path(settings.source)
    source = settings.source if rows is None else "tasks"

    def tasks_of(records: Iterable[Record], folder: Path = Path()) -> list[Task]:
        records = list(records)
        _require_columns(records, source, settings)
        return list(_tasks_of(records, folder, settings, for_function))

    if rows is not None and may_be_endless(rows):
        stream = records_of(rows)
        first = list(islice(stream, ROWS_TO_FIND_COLUMNS))
        _require_columns(first, source, settings)
        tasks = take_enough(_tasks_of(chain(first, stream), Path(), settings, for_function), settings)
    elif rows is not None:
        tasks = tasks_of(records_of(rows))
    elif source.startswith(HUB):
        tasks = tasks_of(hub_records(settings))
    elif path.is_dir():
        tasks = list(reader("harbor:harbor_tasks")(path, settings))
    else:
        tasks = tasks_of((Record(place, data) for place, data in read_table(path)), path.parent)
    if not tasks:
        raise RolltapError(f"{source}: there are no tasks in it")
    _require_distinct_ids(tasks)
    return tasks


def _tasks_of(records: Iterable[Record], folder: Path, settings: TaskSettings, for_function: bool) -> Iterator[Task]:
    read = function_task if for_function else task_of
    for number, record in enumerate(records, 1):
        try:
            source_row = row_digest(record.data)
        except RecursionError:
            raise RolltapError(f"{record.place}: one of its values holds itself, or is nested too deeply") from None
        mapped = {field: record.data.get(column) for field, column in settings.columns.items()}
        task = read(Row(record.data | mapped, record.place, number, folder, settings))
        yield replace(task, split=record.split or task.split, source_row=source_row)


def _require_columns(records: Sequence[Record], source: str, settings: TaskSettings) -> None:
    columns = dict.fromkeys(str(key) for record in records for key in record.data)
    for field, column in settings.columns.items():
        if records and column not in columns:
            raise RolltapError(
                f"tasks.columns.{field}: {source} has no column {column!r}, but {', '.join(columns)[:300]}"
            )


def _require_distinct_ids(tasks: Iterable[Task]) -> None:
    places: dict[str, str] = {}
    for task in tasks:
        if task.task_id in places:
            raise RolltapError(f"{task.place}: task_id {task.task_id!r} is already used at {places[task.task_id]}")
        places[task.task_id] = task.place
