"""`rolltap ablate`: variants of an agent, on the same tasks and seeds.

A variant that names a preset or a command starts from a blank [agent], and `memory = false` turns memory off. A user's
own memory file gains no message or lesson.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.figures import Tables, table_lines
from rolltap.core.settings import validated
from rolltap.core.terminal import say
from rolltap.experiments.ablation import SUCCESS, Trial, tables_of
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.tasks.base import Task
from rolltap.orchestrator.collector import TooFewScored, collector
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.plots import draw
from rolltap.orchestrator.reward_stats import write_report
from rolltap.orchestrator.run import Run, checked_agent, open_run, suffix_for
from rolltap.orchestrator.sections import BASE


def ablate(config: Config, home: Path = Path()) -> Tables:
    """Evaluate each variant beside the base, and report the gains. `home` is the config's folder.

    Each variant gets a gateway of its own, so that none starts with a warm cache.
    """
    settings = config.ablate
    if config.agent.is_program and not settings.variants:
        raise RolltapError("ablate.variants: name some. The default ones are layers, which an outside agent has not")
    variants = {BASE: config}
    for name, changes in settings.or_layers.items():
        variants[name] = _varied(config, name, changes, home)
        if variants[name] == config:
            say(f"the variant {name} changes nothing, so it shows what chance alone does")

    with open_run(config, suffix_for(config, "ablate"), needs=[settings.split], others=[*variants.values()]) as run:
        tasks = run.tasks[settings.split]
        levels = _levels(tasks, settings.by)
        trials: dict[str, Trial] = {}
        for number, (name, variant) in enumerate(variants.items()):
            say(f"variant {name}")
            variant_run = replace(run, config=variant, agent=checked_agent(variant, run.folder, tasks))
            trials[name] = asyncio.run(_trial(variant_run, tasks, name, number))
            tables = tables_of(trials, settings.by, levels)  # a fault of a later variant must not cost these
            write_report(run.folder, {"split": settings.split, "sandbox": run.sandbox.name, "tables": tables})
        say("\n".join(table_lines(tables)))
        plot = run.folder / "ablation.png"
        if settings.by:
            draw(plot, tables[f"{SUCCESS}, by {settings.by}"], "success", across=settings.by, lines=True)
        else:
            gains = {name: {"gain": row["gain"]} for name, row in tables[SUCCESS].items() if name != BASE}
            draw(plot, gains, "gain over the base")
        say(f"report: {run.folder / 'report.json'}")
    return tables


async def _trial(run: Run, tasks: Sequence[Task], name: str, number: int) -> Trial:
    """Evaluate one variant. A memory that the run makes is first filled from training tasks; the user's own is not."""
    config = run.config
    settings = config.ablate
    if settings.samples > 1 and not config.rollout.eval_temperature:  # or they would all be alike
        sampled = config.rollout.model_copy(update={"eval_temperature": config.rollout.temperature})
        config = config.model_copy(update={"rollout": sampled})
    practice: list[Task] = []
    if config.memory and not config.memory.file:
        memory = config.memory.model_copy(update={"file": (run.folder / f"memory-{number}.db").absolute()})
        config = config.model_copy(update={"memory": memory})
        practice = run.tasks["train"][: settings.practice]
    async with collector(replace(run, config=config), config.engine) as episodes:
        if practice:
            await episodes.sample_once(practice, "rollout")
        began = time.monotonic()
        try:
            repeated = [task for task in tasks for _ in range(settings.samples)]
            traces = await episodes.evaluate(repeated, f"variant:{name}", 0)
        except TooFewScored as error:
            done = f" Those before it are in {run.folder / 'report.json'}." if number else ""
            raise RolltapError(f"variant {name}: {error}{done}") from error
        return Trial(traces, time.monotonic() - began)


def _varied(config: Config, name: str, changes: Mapping[str, Any], home: Path) -> Config:
    """Apply a variant's changes to the config."""
    data = config.model_dump(exclude_none=True)
    agent = changes.get("agent")
    if isinstance(agent, dict) and agent.keys() & {"preset", "command"}:
        data["agent"] = AgentSettings(seconds=config.agent.seconds).model_dump(include={"seconds"})  # another agent
    if changes.get("memory") in (False, "false"):
        data["memory"] = None
        changes = {key: value for key, value in changes.items() if key != "memory"}
    return validated(Config, _merged(data, changes), f"ablate.variants.{name}", home)


def _merged(data: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(data)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(data.get(key), dict)
        merged[key] = _merged(data[key], value) if is_section else value
    return merged


def _levels(tasks: Sequence[Task], by: str | None) -> dict[str, object]:
    """Read each task's value of the field `by`."""
    if not by:
        return {}
    for task in tasks:
        if by not in task.data:
            raise RolltapError(f"ablate.by: task {task.task_id!r} has no {by!r}, but {', '.join(task.data)[:200]}")
    return {task.task_id: task.data[by] for task in tasks}
