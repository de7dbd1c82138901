"""`rolltap eval RUN`: compare evaluations that are already recorded."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import warn
from rolltap.traces.comparison.changes import compare
from rolltap.traces.comparison.evaluations import baseline, evaluations, latest, named
from rolltap.traces.comparison.lines import change_lines, side_by_side
from rolltap.traces.comparison.results import Result
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter
from rolltap.traces.types import Trace


class Source(NamedTuple):
    """A run's folder, and perhaps one of its evaluations."""

    folder: Path
    evaluation: str | None


class _Side(NamedTuple):
    folder: Path
    evaluation: str
    traces: dict[str, Trace]

    @property
    def title(self) -> str:
        return f"{self.folder}@{self.evaluation}"

    @property
    def results(self) -> list[Result]:
        return [Result.of(trace) for trace in self.traces.values()]


def source_of(text: str) -> Source | None:
    """Read RUN or RUN@EVALUATION. Returns None if the text names no run."""
    if Path(text, "traces").is_dir():
        return Source(Path(text), None)
    folder, _, evaluation = text.rpartition("@")
    if folder and Path(folder, "traces").is_dir():
        return Source(Path(folder), evaluation)
    return None


def stored_lines(
    run: Source, against: Source | None, fields: Sequence[str], task_id: str | None, width: int
) -> Iterator[str]:
    """Yield what changed from `against` to `run`: by default, from the run's first evaluation to its last."""
    after = _read(run)
    before = _read(against) if against else _read(run, baseline_of=after.evaluation)
    changes = compare(before.results, after.results)
    if not changes.tasks:
        raise RolltapError(f"{before.title} and {after.title} have no scored task in common")
    yield f"before: {before.title}"
    yield f"after:  {after.title}"
    if task_id is None:
        yield from change_lines(changes, fields)
        yield "\nfor a task's two episodes side by side, add --task ID"
        return
    task = next((task for task in changes.tasks if task.task_id == task_id), None)
    if task is None:
        raise RolltapError(f"--task: the two sides did not both score a task {task_id!r}")
    yield ""
    yield from side_by_side(before.traces[task.before_episode], after.traces[task.after_episode], width)


def _read(source: Source, baseline_of: str | None = None) -> _Side:
    """Read the evaluation that a source names, or else its latest, or else the baseline of another."""
    with Dataset(source.folder) as dataset:
        dataset.prepare()
        found = evaluations(dataset)
        if not found:
            raise RolltapError(f"{source.folder} holds no evaluation. To make one: rolltap eval CONFIG")
        name = baseline(found, baseline_of) if baseline_of else source.evaluation or latest(found)
        if name is None:
            raise RolltapError(f"{source.folder} has nothing earlier to compare with. Name a run with --against.")
        traces = dataset.traces(Filter(episode=named(found, name).episodes), ids=False)
        side = _Side(source.folder, name, {trace.episode.episode_id: trace for trace in traces})
        for path, problem in dataset.problems.items():
            warn(f"{path}: {problem}")
        return side
