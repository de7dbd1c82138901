"""Episodes on a real two-node Ray cluster on this machine: throughput against workers, and a node killed mid-run.

python benchmarks/training/cluster.py

The agent, sandbox, check, gateway and journal are real. The engine is scripted, and takes as long as a real one might.
Workers share this machine's cores, so the last row, one worker with as many agents as eight, shows what Ray costs.
It runs in a network that has loopback alone.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
from tokenizers import Tokenizer

from rolltap.gateway.engines.base import Generation, Tokens
from rolltap.gateway.tokens.model_files import ModelFiles, read_model_files
from rolltap.orchestrator.collector import collector
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.run import open_run
from rolltap.traces.rewards import reward
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[2] / "tests" / "support")]
from figures import row, table
from ray_nodes import ADDRESS, OFFLINE, Nodes, cluster, offline_env
from scripted import MODEL, ScriptedEngine

CALL_SECONDS, AGENTS, GROUP = 1.0, 8, 8  # agents: of each worker


class SlowEngine(ScriptedEngine):
    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        await asyncio.sleep(CALL_SECONDS)
        async for tokens in super().generate(generation):
            yield tokens


async def open_engine(engine: object, model: object, files: ModelFiles) -> SlowEngine:
    return SlowEngine(Tokenizer.from_str(files.tokenizer), default="ls")


def played(
    folder: Path, episodes: int, settings: list[str], progress: Callable[[str], None] = lambda _: None
) -> tuple[list[str], float, float, TraceReader]:
    """The episodes' ids, their seconds, the machine's share of busy CPU, and the traces."""

    async def play() -> tuple[list[str], float, float, TraceReader]:
        async with collector(run, config.engine) as own:
            tasks = [task for task in run.tasks["train"] if task.max_turns == 1][: episodes // GROUP]
            started, _ = time.monotonic(), psutil.cpu_percent()
            ids = await own.rollouts.run(tasks, GROUP, Sampling(seed=0), {}, progress)
            return ids, time.monotonic() - started, psutil.cpu_percent(), own.reader

    usual = [f"runs={folder}", f"engine.kind={__file__}:open_engine", f"rollout.concurrency={AGENTS}"]
    with open_run(config := load_config("cpu", [*usual, "tasks.source=shell", *settings]), "", ["train"]) as run:
        return asyncio.run(play())


def throughput(folder: Path) -> list[list[Any]]:
    on_ray = f"cluster.address={ADDRESS}"
    ways = [("in the run's process", 1, []), ("Ray, one node", 1, [on_ray, "cluster.resource=second"])]
    ways += [("Ray, two nodes", 2 * count, [on_ray, f"cluster.workers_per_node={count}"]) for count in (1, 2, 4)]
    rows = []
    for way, workers, settings, agents in [*((*way, AGENTS) for way in ways), (*ways[0], 8 * AGENTS)]:
        ids, seconds, busy, _ = played(folder, 12 * agents * workers, [*settings, f"rollout.concurrency={agents}"])
        rows.append([way, workers, workers * agents, len(ids), len(ids) / seconds, f"{busy:.0f}%"])
    return rows


def killed(folder: Path, nodes: Nodes, episodes: int = 160) -> tuple[dict[str, int], dict[str, int]]:
    """What happened, and counts that must be zero."""
    finished: list[str] = []

    def progress(episode_id: str) -> None:
        finished.append(episode_id)
        if len(finished) == episodes // 3:
            nodes.kill("second")

    ids, _, _, reader = played(folder, episodes, [f"cluster.address={ADDRESS}"], progress)
    traces = {trace.episode.episode_id: trace for trace in reader}
    scored = {key for key, trace in traces.items() if reward(trace) is not None}
    seeds = Counter(traces[key].episode.sampling.seed for key in scored)
    lost = [trace for key, trace in traces.items() if key not in scored]
    happened = {"asked for": episodes, "finished before the kill": episodes // 3, "cut off by it": len(lost)}
    return happened | {"scored in the end": len(scored)}, {
        "finished, and then missing": len({*finished, *ids} - scored),
        "cut off, and not played again": sum(trace.episode.sampling.seed not in seeds for trace in lost),
        "scored twice": sum(count > 1 for count in seeds.values()),
        "problems in the traces": len(check(reader).problems),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name, cluster("first", "second") as nodes:
        rates, (happened, faults) = throughput(Path(name)), killed(Path(name), nodes)
    table("workers run", "workers", "agents at once", "episodes", "a second", "CPU busy")
    for cells in rates:
        row(*cells)
    table("with a node killed", "episodes")
    for pair in chain(happened.items(), faults.items()):
        row(*pair)
    sys.exit(any(faults.values()) or not happened["cut off by it"])


if __name__ == "__main__":
    if "OFFLINE" not in os.environ:
        read_model_files(MODEL)  # while there is a network
        sys.exit(subprocess.run([*OFFLINE, sys.executable, __file__], env=offline_env() | {"OFFLINE": "1"}).returncode)
    main()
