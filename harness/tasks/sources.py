"""Read the tasks of one source: a table, a Harbor folder, a Hugging Face data set, or rows from Python."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.core.tables import Table, read_table
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.content import row_digest
from rolltap.harness.tasks.harbor.load import harbor_tasks
from rolltap.harness.tasks.hub import hub_records
from rolltap.harness.tasks.iterables import Record, Rows, may_be_endless, records_of, take_enough
from rolltap.harness.tasks.readers.cells import NumberColumn, refuse_error, refuse_lost_answer
from rolltap.harness.tasks.readers.formats import function_task, task_of
from rolltap.harness.tasks.readers.names import COMMON_FIELDS, OWN_FIELDS, column_named, field_named, plain
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.settings import HUB, TaskSettings

ROWS_TO_FIND_COLUMNS = 20  # of an iterable that may be endless

_ID_COLUMNS = {"id", "taskid", "idx", "index", "uid", "uuid"}


def read_tasks(settings: TaskSettings, rows: Rows | None = None, *, for_function: bool = False) -> list[Task]:
    """Read the tasks of `rows`, or else of `settings.source`, in their order."""
    path = Path(settings.source)
    source = settings.source if rows is None else "tasks"

    def tasks_of(records: Iterable[Record], folder: Path = Path(), header: Sequence[str] = ()) -> list[Task]:
        records = list(records)
        _require_columns(records, source, settings, header)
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
        tasks = list(harbor_tasks(path, settings))
    else:
        table = read_table(path)
        tasks = tasks_of(_table_records(table, settings, for_function), path.parent, table.columns)
    if not tasks:
        raise RolltapError(f"{source}: there are no tasks in it")
    _require_distinct_ids(tasks)
    return tasks


def _table_records(table: Table, settings: TaskSettings, for_function: bool) -> list[Record]:
    """Give a table's rows. Those of a CSV or TSV file are checked for what a spreadsheet may have done to them."""
    records = [Record(place, dict(data)) for place, data in table.records]
    if table.separator is None:
        return records
    all_are_used = for_function or settings.has_reward_function
    sources = {plain(name) for name in settings.columns.values()}
    for column in table.columns:
        if all_are_used or plain(column) in sources or field_named(column) in (*COMMON_FIELDS, *OWN_FIELDS):
            for record in records:
                refuse_error(record.data.get(column, ""), f"{record.place}: {column}")
    _read_answer_cells(records, table.columns, table.separator, settings)
    # Spreadsheets tend to capitalise, so a user's function also finds each column under its name in lower case.
    return [
        Record(record.place, {column.lower(): cell for column, cell in record.data.items()} | record.data)
        for record in records
    ]


def _read_answer_cells(records: list[Record], header: Sequence[str], separator: str, settings: TaskSettings) -> None:
    """Rewrite the decimal commas of expected answers in place, unless their `match` says what they are."""
    column = column_named(settings.columns.get("expected_answer", "expected_answer"), header)
    if column is None:
        return
    match = column_named(settings.columns.get("match", "match"), header) or "match"
    # With commas between cells, `match = "math"` says that an answer's own comma separates a list.
    may_be_number = ("", "math") if separator == ";" else ("",)
    records = [
        record for record in records if column in record.data and plain(record.data.get(match, "")) in may_be_number
    ]
    numbers = NumberColumn((record.data[column] for record in records), separator)
    for record in records:
        place = f"{record.place}: {column}"
        refuse_lost_answer(record.data[column], place)
        record.data[column] = numbers.read(record.data[column], place)


def _tasks_of(records: Iterable[Record], folder: Path, settings: TaskSettings, for_function: bool) -> Iterator[Task]:
    read = function_task if for_function else task_of
    split_column = plain(settings.columns.get("split", "split"))
    id_columns = _ID_COLUMNS | {plain(settings.columns.get(field, field)) for field in ("task_id", "id")}
    for number, record in enumerate(records, 1):
        content = {plain(key): value for key, value in record.data.items() if plain(key) != split_column}
        try:
            source_row = row_digest(content)
            without_id = {key: value for key, value in content.items() if key not in id_columns}
            row_without_id = row_digest(without_id or content)
        except RecursionError:
            raise RolltapError(f"{record.place}: one of its values holds itself, or is nested too deeply") from None
        task = read(Row(record.data, record.place, number, folder, settings))
        yield replace(task, split=record.split or task.split, source_row=source_row, row_without_id=row_without_id)


def _require_columns(
    records: Sequence[Record], source: str, settings: TaskSettings, header: Sequence[str] = ()
) -> None:
    columns = header or list(dict.fromkeys(str(key) for record in records for key in record.data))
    for field, name in settings.columns.items():
        if records and column_named(name, columns) is None:
            raise RolltapError(
                f"tasks.columns.{field}: {source} has no column {name!r}, but {', '.join(columns)[:300]}"
            )


def _require_distinct_ids(tasks: Iterable[Task]) -> None:
    places: dict[str, str] = {}
    for task in tasks:
        if task.task_id in places:
            raise RolltapError(f"{task.place}: task_id {task.task_id!r} is already used at {places[task.task_id]}")
        places[task.task_id] = task.place
