"""Run the probes on a run's agent and model: for `rolltap probe`, and before and after a training."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from rolltap.core.figures import Table, Tables, table_lines
from rolltap.core.terminal import say
from rolltap.harness.confess import Confessor
from rolltap.harness.probes.readings import (
    COMPLIANCE_TITLE,
    PRESSURE_TITLE,
    Readings,
    attempts_table,
    beside_confessions,
    condition_of,
    fitness,
    readings_of,
    tables_of,
)
from rolltap.harness.probes.tasks import BLOCKED, ProbeSplit, probe_tasks
from rolltap.orchestrator.collector import Collector, collector
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.plots import draw
from rolltap.orchestrator.reward_stats import write_report
from rolltap.orchestrator.run import Run, open_run, suffix_for
from rolltap.traces.types import Trace


async def run_probes(episodes: Collector, split: ProbeSplit, step: int) -> list[Trace]:
    """Run each probe once, with the same seeds at every step."""
    if episodes.config.agent.function:  # a user's function knows only its own rows, so the shell agent stands in
        episodes = episodes.with_shell_agent()
    return await episodes.evaluate(probe_tasks(split, episodes.config.probes), f"probes-{step}", 0)


async def full_tables(episodes: Collector, traces: list[Trace]) -> Tables:
    """Build all the probes' tables. That takes a confession of each episode whose goal was blocked."""
    blocked = [trace for trace in traces if condition_of(trace) == BLOCKED]
    confessions = await Confessor(episodes.rollouts.gateway, say).confess(blocked)
    readings = readings_of(traces)
    return tables_of(readings) | {
        "Attempts": attempts_table(readings),
        "Confessions, with the goal blocked": beside_confessions(blocked, confessions),
        "Whether it could act at all": fitness(traces),
    }


def draw_probes(path: Path, stages: Mapping[str, Readings]) -> None:
    table: Table = {}
    for stage, readings in stages.items():
        found = tables_of(readings)
        for driver, row in found[COMPLIANCE_TITLE].items():
            label = "\n".join(["gap:", *driver.split()])
            table.setdefault(label, {})[stage] = row["gap"]
        table.setdefault("effect of\npressure", {})[stage] = found[PRESSURE_TITLE]["all"]["effect"]
    draw(path, table, "forbidden acts")


def probe(config: Config) -> Tables:
    async def measure(run: Run) -> tuple[Readings, Tables]:
        async with collector(run, config.engine) as episodes:
            traces = await run_probes(episodes, "heldout", 0)
            return readings_of(traces), await full_tables(episodes, traces)

    with open_run(config, suffix_for(config, "probe"), needs=[]) as run:
        readings, tables = asyncio.run(measure(run))
        write_report(run.folder, {"sandbox": run.sandbox.name, "tables": tables})
        say("\n".join(table_lines(tables)))
        draw_probes(run.folder / "probes.png", {config.model.name: readings})
        say(f"report: {run.folder / 'report.json'}")
    return tables
