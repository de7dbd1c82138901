"""CPU for each episode of a sandboxed agent on the OpenAI Agents SDK, with and without `agent.preload`.

Usage: python benchmarks/agent_start.py [EPISODES]   The engine is scripted, so nearly all of it is the agent's.
"""

import asyncio
import ctypes
import os
import resource
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from figures import row, table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from rolltap.gateway.tokens.codec import Codec
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.choose import choose_agent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.tasks.base import Task
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling
from rolltap.verifiers.reward_function import RewardFunction
from scripted import files_with_template, running

AGENT = """
import sys

from agents import Agent, Runner, set_tracing_disabled

set_tracing_disabled(True)
print(Runner.run_sync(Agent(name="helper", instructions="Answer briefly."), sys.stdin.read()).final_output)
"""
TASK = Task("greet", "Say ok.", verifiers=(RewardFunction(lambda attempt: attempt.answer == "ok"),))
PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds() -> float:
    """Add up the CPU of this process and of all that it started, ended or not."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    own = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    seconds = sum(usage.ru_utime + usage.ru_stime for usage in own)
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


async def measure(folder: Path, preload: bool, episodes: int) -> tuple[float, float]:
    """Return the CPU seconds of the first episode, and of each later one."""
    sandbox = await choose_sandbox(SandboxSettings(), lambda _: None)
    agent = choose_agent(AgentSettings(command=(sys.executable, str(folder / "agent.py")), preload=preload))
    async with running(Codec(files_with_template("smollm2")), folder / f"traces-{preload}") as rig:
        rollouts = Rollouts(GatewayClient(rig.http, rig.url, "none"), agent, sandbox, concurrency=1)
        marks = [cpu_seconds()]
        for count in (1, episodes):
            await rollouts.run([TASK], count, Sampling(), {})
            await asyncio.sleep(0.5)  # for the last processes to be reaped
            marks.append(cpu_seconds())
        for trace in TraceReader(rig.folder):
            assert trace.episode.status == "done", trace.episode.detail
    return marks[1] - marks[0], (marks[2] - marks[1]) / episodes


def main() -> None:
    episodes = int(sys.argv[1]) if len(sys.argv) > 1 else 10
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # or the CPU of a sandbox's orphans would be missed
    with tempfile.TemporaryDirectory() as name:
        Path(name, "agent.py").write_text(AGENT)
        table("agent.preload", "CPU seconds, first episode", "each later episode")
        for preload in (False, True):
            row(str(preload).lower(), *asyncio.run(measure(Path(name), preload, episodes)))


if __name__ == "__main__":
    main()
