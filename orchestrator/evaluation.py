"""`rolltap rollout` and `rolltap eval`: run and score episodes, with no training."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.core.terminal import counted, say
from rolltap.gateway.engines.registry import is_hosted
from rolltap.gateway.engines.weights import kind_of
from rolltap.gateway.settings import ModelSettings
from rolltap.harness.rollout import recorded_metadata
from rolltap.harness.tasks.base import Task
from rolltap.orchestrator.background import in_background
from rolltap.orchestrator.collector import collector, require_mostly_scored
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.estimates import differences, estimate_lines, estimates, rewards_by_task
from rolltap.orchestrator.reward_stats import RewardStats, breakdown, write_report
from rolltap.orchestrator.run import Given, Run, open_run
from rolltap.traces.comparison.changes import compare
from rolltap.traces.comparison.lines import change_lines
from rolltap.traces.comparison.results import Result, task_fields
from rolltap.traces.types import Trace

BASE = "base"  # for `against`: the model with no adapter


def rollout(config: Config) -> RewardStats:
    """Run and score one step's worth of training tasks, a group of episodes for each."""

    async def collect(run: Run) -> list[Trace]:
        tasks = run.tasks["train"][: config.rollout.tasks_per_step]
        async with collector(run, config.engine) as episodes:
            return await episodes.sample(tasks, "rollout", step=0)

    with open_run(config, "-rollout", needs=["train"], resume=True) as run:
        with in_background() as background:
            traces = background.wait(collect(run))
        require_mostly_scored(traces)
        stats = RewardStats.of(traces)
        write_report(run.folder, {"rollout": asdict(stats), "sandbox": run.isolation})
        say("\n".join([f"train tasks: {stats}", *breakdown(stats), _pointer(run)]))
    return stats


def evaluate(
    config: Config, samples: int = 1, against: str | None = None, given: Given | None = None, fields: Sequence[str] = ()
) -> dict[str, Any]:
    """Run `samples` episodes of each held-out task, and return the report.

    `against` is a second checkpoint to compare with: an adapter's folder, a whole model's, or `BASE`. The comparison is
    printed by each of the tasks' `fields`.
    """
    why = ""
    if samples > 1 and not config.rollout.eval_temperature:
        why = ", as in training: at rollout.eval_temperature=0 they would all be alike"
        sampled = config.rollout.model_copy(update={"eval_temperature": config.rollout.temperature})
        config = config.model_copy(update={"rollout": sampled})
    other = None if against is None else _opponent(config, against)
    with open_run(config, "-eval", needs=["heldout"], resume=True, given=given) as run:
        _require_fields(run.tasks["heldout"], fields)
        temperature = config.rollout.eval_temperature
        tasks = len(run.tasks["heldout"])
        say(f"{counted(samples, 'episode')} of each task, at temperature {temperature:g}{why}")
        report: dict[str, Any] = {"samples": samples, "temperature": temperature, "sandbox": run.isolation}
        report["eval"], ours = _measured(run, samples, "heldout", "heldout tasks")
        write_report(run.folder, report)  # a fault of the second checkpoint must not cost the first one's result
        if other:
            is_same_model = other.model.name == config.model.name
            theirs_name = _name(other.model) if is_same_model else other.model.name
            ours_name = _name(config.model) if is_same_model else str(config.model.adapter or config.model.name)
            label = f"against {theirs_name}"
            report["against"], theirs = _measured(replace(run, config=other), samples, "against", label)
            write_report(run.folder, report)
            say(f"{ours_name} less {theirs_name}, task by task:")
            report["comparison"] = _compared(theirs, ours, tasks, fields)
            write_report(run.folder, report)
            say(f"\nfor a task's two episodes side by side: rolltap eval {run.folder} --task ID")
        say(_pointer(run))
    return report


def _opponent(config: Config, against: str) -> Config:
    if is_hosted(config.engine.kind):
        raise RolltapError("--against: it compares adapters, and a hosted model cannot load one")
    changes = {"adapter": None if against == BASE else against, "head": None}
    if against != BASE and kind_of(Path(against)) == "checkpoint":
        changes |= {"name": against, "adapter": None}
    model = validated(ModelSettings, config.model.model_dump() | changes, "--against")
    ours, theirs = ((side.name, side.adapter and side.adapter.resolve()) for side in (config.model, model))
    if ours == theirs:
        raise RolltapError(f"--against: both sides would be {_name(model)}. Name the other with model.adapter=DIR.")
    return config.model_copy(update={"model": model})


def _measured(run: Run, samples: int, phase: str, label: str) -> tuple[dict[str, Any], list[Trace]]:
    """Evaluate one checkpoint. Each gets its own gateway, since an engine cannot go back to having no adapter."""
    tasks = run.tasks["heldout"]
    adapter = run.config.model.adapter

    async def collect() -> list[Trace]:
        async with collector(run, run.config.engine) as episodes:
            # Seeds follow from the run's seed, the step and the place in this list, so both checkpoints get the same.
            return await episodes.evaluate([task for task in tasks for _ in range(samples)], phase, 0)

    with in_background() as background:
        traces = background.wait(collect())
    stats = RewardStats.of(traces)
    found = estimates(rewards_by_task(traces))
    say("\n".join([f"{label}: {stats}", *estimate_lines(found, len(tasks)), *breakdown(stats)]))
    figures = {name: asdict(estimate) for name, estimate in found.items()}
    return asdict(stats) | {"adapter": str(adapter) if adapter else None, "estimates": figures}, traces


def _compared(before: Sequence[Trace], after: Sequence[Trace], tasks: int, fields: Sequence[str]) -> dict[str, Any]:
    """Print what changed, and return the report's `comparison`."""
    changes = compare(list(map(Result.of, before)), list(map(Result.of, after)))
    if 2 * len(changes.tasks) < tasks:
        raise RolltapError(f"only {len(changes.tasks)} of {tasks} tasks were scored on both sides, too few to compare")
    gains = differences(rewards_by_task(after), rewards_by_task(before))
    say("\n".join([*estimate_lines(gains, tasks, signed=True), *change_lines(changes, fields)]))
    return {
        "differences": {name: asdict(gain) for name, gain in gains.items()},
        "won": changes.ids("won"),
        "lost": changes.ids("lost"),
        "tied": len(changes.ids("tied")),
    }


def _require_fields(tasks: Sequence[Task], fields: Sequence[str]) -> None:
    known = sorted({name for task in tasks for name in task_fields(recorded_metadata(task))})
    for field in fields:
        if field not in known:
            raise RolltapError(f"--by: no held-out task has a field {field!r}. They have: {', '.join(known) or 'none'}")


def _name(model: ModelSettings) -> str:
    return str(model.adapter or "the base model")


def _pointer(run: Run) -> str:
    return f"to see the episodes: rolltap traces ls {run.folder / 'traces'}"
