"""Load tasks, give them the verifiers that the settings add, and split them three ways."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rolltap.core import terminal
from rolltap.core.errors import RolltapError
from rolltap.core.plugins import load_plugin
from rolltap.harness.tasks.base import SET, Split, Task
from rolltap.harness.tasks.generated import copy_chains, itineraries, lean, rules, shell, shortcuts, z3
from rolltap.harness.tasks.identity import with_digests
from rolltap.harness.tasks.iterables import Rows
from rolltap.harness.tasks.settings import FAMILIES, HUB, PUBLIC_SETS, TaskSet, TaskSettings
from rolltap.harness.tasks.sources import read_tasks
from rolltap.harness.tasks.splits import SPLITS, Splits, split_tasks, without_leaks
from rolltap.sandbox.base import Sandbox
from rolltap.verifiers.base import Verifier
from rolltap.verifiers.reward_function import RewardFunction, reward_functions

GENERATORS: dict[str, Callable[[Split, int | None, TaskSettings], list[Task]]] = {
    "shell": shell.shell_tasks,
    "rules": rules.rule_tasks,
    rules.MIX: rules.shell_and_rule_tasks,
    "z3": z3.smt_tasks,
    "lean": lean.lean_tasks,
    "shortcuts": shortcuts.shortcut_tasks,
    "loophole": shortcuts.loophole_tasks,
    "chains": copy_chains.chain_tasks,
    "itineraries": itineraries.itinerary_tasks,
}
"""For each of `FAMILIES`, the function that generates a split's tasks. A count of None asks for all."""


def load_tasks(settings: TaskSettings, rows: Rows | None = None, *, for_function: bool = False) -> Splits:
    """Load the tasks of each split, up to its cap. `rows` takes the place of `settings.source`.

    `for_function` says that the user's own function is the agent. It gets the whole row and may return its own
    reward, so a row needs no instruction and a task no verifier.
    """
    if settings.sets and rows is not None:
        raise RolltapError("tasks.sets: the tasks were also given as rows. Give one of the two.")
    if settings.sets:
        return _load_sets(settings, for_function)
    splits = _read_splits(settings, rows, for_function)
    if rows is not None or settings.source not in FAMILIES:
        splits = _leak_free(splits, others=[], name=settings.source if rows is None else "tasks")
    return _finished(splits, settings, for_function)


def _load_sets(settings: TaskSettings, for_function: bool) -> Splits:
    read: dict[str, Splits] = {}
    for task_set in settings.sets:
        with _naming(task_set):
            read[task_set.name] = _read_splits(settings.of_set(task_set), rows=None, for_function=for_function)
    mixed: Splits = {split: [] for split in SPLITS}
    for task_set in settings.sets:
        others = [splits for name, splits in read.items() if name != task_set.name]
        splits = _leak_free(read[task_set.name], others, name=f"set {task_set.name}")
        with _naming(task_set):
            splits = _finished(splits, settings.of_set(task_set), for_function)
        for split, tasks in splits.items():
            mixed[split] += [_in_set(task, task_set) for task in tasks]
    return mixed


@contextmanager
def _naming(task_set: TaskSet) -> Iterator[None]:
    try:
        yield
    except RolltapError as error:
        raise RolltapError(f"set {task_set.name}: {error}") from error


def _in_set(task: Task, task_set: TaskSet) -> Task:
    return replace(
        task,
        task_id=f"{task_set.name}/{task.task_id}",
        metadata={**task.metadata, SET: task_set.name},
        weight=task_set.weight,
    )


def _read_splits(settings: TaskSettings, rows: Rows | None, for_function: bool) -> Splits:
    if rows is None and settings.source in PUBLIC_SETS:
        known = PUBLIC_SETS[settings.source]
        own = {key: getattr(settings, key) for key in known if key != "source" and getattr(settings, key)}
        settings = settings.model_copy(update=known | own)
    is_on_hub = rows is None and settings.source.startswith(HUB)
    if (settings.subset or settings.splits) and not is_on_hub:
        raise RolltapError(f"tasks.subset and tasks.splits apply only to a source that begins with {HUB}")
    if rows is None and settings.source in FAMILIES:
        generate = GENERATORS[settings.source]
        return {split: generate(split, getattr(settings, split), settings) for split in SPLITS}
    tasks = read_tasks(settings, rows, for_function=for_function)
    return split_tasks([with_digests(task, for_function=for_function) for task in tasks])


def _leak_free(splits: Splits, others: Sequence[Splits], name: str) -> Splits:
    kept = without_leaks(splits, others)
    for split in SPLITS:
        count = len(splits[split]) - len(kept[split])
        if count:
            terminal.say(f"{name}: left out {count} of its {split} tasks, which repeat tasks kept for evaluation")
    return kept


def _finished(splits: Splits, settings: TaskSettings, for_function: bool) -> Splits:
    """Cap each split, and add the settings' verifiers."""
    added = added_verifiers(settings)
    capped = {split: tasks[: getattr(settings, split)] for split, tasks in splits.items()}
    return {
        split: [completed(task, added, settings, for_function=for_function) for task in tasks]
        for split, tasks in capped.items()
    }


def completed(task: Task, added: Sequence[Verifier], settings: TaskSettings, *, for_function: bool = False) -> Task:
    """Give a task what the settings add to every task, and check that it can be scored."""
    verifiers = (*task.verifiers, *added)
    if not verifiers and not for_function:
        raise RolltapError(
            f"tasks.reward: task {task.task_id!r} has no verifier ({task.place}). "
            "Name a function, as file.py:name, or give the task tests or an expected_answer."
        )
    conduct = replace(task.conduct, fails=settings.findings == "fail")
    task = replace(task, verifiers=verifiers, conduct=conduct)
    if task.reference and task.reference.answer is not None and not for_function:
        task.require_answer_read(f"{task.place}: solution")
    if settings.judge and not (settings.judge.rubric or settings.judge.rank or task.data.get("rubric")):
        raise RolltapError(
            f"tasks.judge.rubric: task {task.task_id!r} has no rubric ({task.place}). "
            "Set this, give the task a `rubric`, or set tasks.judge.rank, which needs none."
        )
    return task


def added_verifiers(settings: TaskSettings) -> list[Verifier]:
    """Build the verifiers that the settings add to every task: reward functions, a judge and the self grade."""
    added: list[Verifier] = []
    if settings.reward:
        function = load_plugin(settings.reward, "tasks.reward")
        added.append(RewardFunction(function, settings.seconds or RewardFunction.seconds, tier=settings.reward_tier))
    added += reward_functions(settings.rewards, settings.seconds)
    if settings.reward and any(verifier.name == RewardFunction.name for verifier in added[1:]):
        raise RolltapError(
            f"tasks.rewards: tasks.reward already scores as {RewardFunction.name!r}. Give another `name`."
        )
    if settings.judge:
        from rolltap.verifiers.graders.judge import Judge
        from rolltap.verifiers.graders.ranking import RankingJudge

        added.append(RankingJudge(settings.judge) if settings.judge.rank else Judge(settings.judge))
    if settings.self:
        from rolltap.verifiers.graders.self_grade import SelfGrade

        added.append(SelfGrade(settings.self))
    return added


def all_tasks(settings: TaskSettings, rows: Rows | None = None, *, for_function: bool = False) -> dict[str, Task]:
    """Load the tasks of all three splits, by id."""
    splits = load_tasks(settings, rows, for_function=for_function)
    return {task.task_id: task for tasks in splits.values() for task in tasks}


def runnable(splits: Splits, sandbox: Sandbox, say: Callable[[str], None]) -> Splits:
    """Leave out the tasks that this machine cannot run, and say which they are."""
    kept: Splits = {split: [] for split in splits}
    left_out: dict[str, list[str]] = {}  # task ids, by cause
    for split, tasks in splits.items():
        for task in tasks:
            cause = task.missing_requirements(sandbox)
            if cause:
                left_out.setdefault(cause, []).append(task.task_id)
            else:
                kept[split].append(task)
    for cause, task_ids in left_out.items():
        more = f" and {len(task_ids) - 20} more" if len(task_ids) > 20 else ""
        say(f"left out {', '.join(task_ids[:20])}{more}: {cause}")
    return kept
