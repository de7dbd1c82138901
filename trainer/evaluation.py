"""`rolltap rollout` and `rolltap eval`: run and score episodes, with no training."""

import asyncio
from dataclasses import asdict

from rolltap.harness.tasks.base import Split
from rolltap.traces.display import say
from rolltap.traces.types import Trace
from rolltap.trainer.collector import collector
from rolltap.trainer.config import Config
from rolltap.trainer.measure import Measure, write_report
from rolltap.trainer.run import Run, open_run


def rollout(config: Config) -> Measure:
    """One step's worth of training tasks, a group each."""
    return _measure(config, "rollout", "train")


def evaluate(config: Config) -> Measure:
    return _measure(config, "eval", "heldout")


def _measure(config: Config, command: str, split: Split) -> Measure:
    async def collect(run: Run) -> list[Trace]:
        async with collector(run, config.engine) as episodes:
            if command == "eval":
                return await episodes.evaluate(run.tasks[split], split, 0)
            return await episodes.sample(run.tasks[split][: config.rollout.tasks_per_step], command, 0)

    with open_run(config, f"-{command}", needs=[split]) as run:
        measure = Measure.of(asyncio.run(collect(run)))
        write_report(run.folder, {command: asdict(measure), "sandbox": run.sandbox.name})
        say(f"{split} tasks: {measure}\nto see the episodes: rolltap traces ls {run.folder / 'traces'}")
    return measure
