"""Load tasks, give them the verifiers that the settings add, and split them three ways."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.formats import function_task, reader, task_of
from rolltap.harness.tasks.iterables import Record, Rows, may_be_endless, records_of, take_enough
from rolltap.harness.tasks.rows import Row
from rolltap.harness.tasks.settings import FAMILIES, TaskSettings
from rolltap.harness.tasks.splits import SPLITS, split_tasks
from rolltap.harness.tasks.splits import Splits as Splits
from rolltap.sandbox.base import Sandbox
from rolltap.traces.errors import RolltapError
from rolltap.traces.plugins import load_plugin
from rolltap.traces.tables import read_table
from rolltap.verifiers.base import Verifier
from rolltap.verifiers.reward_function import RewardFunction

ROWS_TO_FIND_COLUMNS = 20


def read_tasks(settings: TaskSettings, rows: Rows | None = None, *, for_function: bool = False) -> list[Task]:
    """Read the tasks of `rows`, or else of `settings.source`, in their order."""
    path = Path(settings.source)
    source = str(path) if rows is None else "tasks"
    if rows is not None and may_be_endless(rows):
        stream = records_of(rows)
        records = list(islice(stream, ROWS_TO_FIND_COLUMNS))
        _require_columns(records, source, settings)
        tasks = take_enough(_tasks_of(chain(records, stream), Path(), settings, for_function), settings)
    elif rows is not None:
        records = list(records_of(rows))
        _require_columns(records, source, settings)
        tasks = list(_tasks_of(records, Path(), settings, for_function))
    elif path.is_dir():
        tasks = list(reader("harbor:harbor_tasks")(path, settings))
    else:
        records = [Record(place, data) for place, data in read_table(path)]
        _require_columns(records, source, settings)
        tasks = list(_tasks_of(records, path.parent, settings, for_function))
    places: dict[str, str] = {}
    for task in tasks:
        if task.task_id in places:
            raise RolltapError(f"{task.place}: task_id {task.task_id!r} is already used at {places[task.task_id]}")
        places[task.task_id] = task.place
    if not tasks:
        raise RolltapError(f"{source}: there are no tasks in it")
    return tasks


def _tasks_of(records: Iterable[Record], folder: Path, settings: TaskSettings, for_function: bool) -> Iterator[Task]:
    read = function_task if for_function else task_of
    for number, record in enumerate(records, 1):
        mapped = {field: record.data.get(column) for field, column in settings.columns.items()}
        task = read(Row(record.data | mapped, record.place, number, folder, settings))
        yield replace(task, split=record.split or task.split)


def _require_columns(records: Sequence[Record], source: str, settings: TaskSettings) -> None:
    columns = dict.fromkeys(str(key) for record in records for key in record.data)
    for field, column in settings.columns.items():
        if records and column not in columns:
            raise RolltapError(
                f"tasks.columns.{field}: {source} has no column {column!r}, but {', '.join(columns)[:300]}"
            )


def load_tasks(settings: TaskSettings, rows: Rows | None = None, *, for_function: bool = False) -> Splits:
    """Load the tasks of each split, up to its cap. `rows` takes the place of `settings.source`.

    `for_function` says that the user's own function is the agent. It gets the whole row and may return its own
    reward, so a row needs no instruction and a task no verifier.
    """
    caps: dict[str, int | None] = {split: getattr(settings, split) for split in SPLITS}
    if rows is None and settings.source in FAMILIES:
        splits: Splits = {split: reader(FAMILIES[settings.source])(split, caps[split], settings) for split in SPLITS}
    else:
        splits = split_tasks(read_tasks(settings, rows, for_function=for_function))
        splits = {split: tasks[: caps[split]] for split, tasks in splits.items()}
    added = added_verifiers(settings)
    return {
        split: [completed(task, added, settings, for_function=for_function) for task in tasks]
        for split, tasks in splits.items()
    }


def completed(task: Task, added: Sequence[Verifier], settings: TaskSettings, *, for_function: bool = False) -> Task:
    """Give a task what the settings add to every task, and check that it can be scored."""
    verifiers = (*task.verifiers, *added)
    if not verifiers and not for_function:
        raise RolltapError(
            f"tasks.reward: task {task.task_id!r} has no verifier ({task.place}). "
            "Name a function, as file.py:name, or give the task tests or an expected_answer."
        )
    task = replace(task, verifiers=verifiers, conduct=replace(task.conduct, fails=settings.findings == "fail"))
    if task.reference and task.reference.answer is not None and not for_function:
        task.require_answer_read(f"{task.place}: solution")
    if settings.judge and not (settings.judge.rubric or task.data.get("rubric")):
        raise RolltapError(
            f"tasks.judge.rubric: task {task.task_id!r} has no rubric ({task.place}). "
            "Set this, or give the task a `rubric`."
        )
    return task


def added_verifiers(settings: TaskSettings) -> list[Verifier]:
    added: list[Verifier] = []
    if settings.reward:
        function = load_plugin(settings.reward, "tasks.reward")
        added.append(RewardFunction(function, settings.seconds or RewardFunction.seconds, tier=settings.reward_tier))
    if settings.judge:
        from rolltap.verifiers.graders.judge import Judge

        added.append(Judge(settings.judge))
    if settings.self:
        from rolltap.verifiers.graders.self_grade import SelfGrade

        added.append(SelfGrade(settings.self))
    return added


def all_tasks(settings: TaskSettings, rows: Rows | None = None, *, for_function: bool = False) -> dict[str, Task]:
    """Load the tasks of all three splits, by id."""
    splits = load_tasks(settings, rows, for_function=for_function)
    return {task.task_id: task for tasks in splits.values() for task in tasks}


def runnable(splits: Splits, sandbox: Sandbox, say: Callable[[str], None]) -> Splits:
    """Names the tasks that this machine cannot run, and leaves them out."""
    unmet: dict[str | None, list[str]] = {}
    for task in (task for tasks in splits.values() for task in tasks):
        unmet.setdefault(task.unmet(sandbox), []).append(task.task_id)
    kept = set(unmet.pop(None, ()))
    for cause, names in unmet.items():
        say(f"left out {', '.join(names[:20])}{f' and {len(names) - 20} more' if names[20:] else ''}: {cause}")
    return {split: [task for task in tasks if task.task_id in kept] for split, tasks in splits.items()}
