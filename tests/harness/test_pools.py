"""Set-up, agents and scoring in pools of their own: real gateway, sandbox and agents, on a scripted engine."""

import asyncio
import tempfile
from dataclasses import replace

import psutil
import pytest

from rolltap.harness.agents.answer import AnswerAgent
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.command import CommandAgent
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.tasks.base import Task
from rolltap.harness.worker import Pools
from rolltap.traces.rewards import reward
from rolltap.traces.samples import samples
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling, Score
from rolltap.verifiers.base import Verdict, Verifier
from rolltap.verifiers.final_state import FinalState
from scripted import until

SEEDED = Sampling(seed=1)


class Held(Verifier):
    """A verifier, and a set-up, that take as long as the test likes."""

    name, tier = "held", "tests"

    def __init__(self):
        self.gate, self.waiting = asyncio.Event(), 0

    async def _wait(self):
        self.waiting += 1
        await self.gate.wait()

    async def verify(self, attempt, means):
        await self._wait()
        return Verdict(Score(value=1))

    async def start(self, workspace, sandbox):
        await self._wait()
        return sandbox


QUICK = Task("quick", "Make a.", verifiers=(FinalState({"a": ""}),))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def rollouts(rig, sandbox):
    return Rollouts(GatewayClient(rig.http, rig.url, "none"), AnswerAgent(AgentSettings()), sandbox, 1)


def traces(rig):
    return list(TraceReader(rig.folder))


async def test_slow_tests_hold_no_agent_and_the_workspaces_of_all_runs_are_bounded(rig, rollouts, scratch):
    rollouts = replace(rollouts, pools=Pools(scorers=2, workspaces=5))
    task = Task("slow", "Go.", verifiers=(held := Held(),))
    runs = asyncio.gather(*(rollouts.run([task], 4, SEEDED, {}) for _ in range(2)))
    await until(lambda: [trace.episode.status for trace in traces(rig)] == ["done"] * 5)
    assert (held.waiting, len(list(scratch.iterdir()))) == (2, 2 * 5)  # a workspace, and the copy of its start
    held.gate.set()
    await runs
    assert [reward(trace) for trace in traces(rig)] == [1] * 8


async def test_a_slow_set_up_holds_no_agent_and_changes_no_seed(rig, rollouts):
    rollouts = replace(rollouts, pools=Pools(setups=2))
    tasks = [replace(QUICK, task_id="slow", environment=(held := Held())), QUICK]
    run = asyncio.create_task(rollouts.run(tasks, 1, SEEDED, {"step": 1}))
    await until(lambda: any(trace.scores for trace in traces(rig)))
    held.gate.set()
    both = TraceReader(rig.folder).read(await run + await rollouts.run(tasks, 1, SEEDED, {"step": 1}))
    seeds = [trace.calls[0].sampling.seed for trace in both]
    assert seeds[:2] == seeds[2:] and seeds[0] != seeds[1]
    assert len({trace.episode.group_id for trace in both}) == 4


async def test_runs_share_the_bound_on_agents_and_a_copy_has_its_own(rig, rollouts):
    rig.engine.default = [gate := asyncio.Event(), min(rig.gateway.codec.stop_ids)]
    three = rollouts, rollouts, replace(rollouts, concurrency=2)
    runs = asyncio.gather(*(own.run([QUICK], 2, SEEDED, {}) for own in three))
    await until(lambda: rig.engine.running >= 3 and len(traces(rig)) == 5)
    assert rig.engine.running == 3
    gate.set()
    await runs


async def test_cancelling_ends_episodes_at_every_stage_unscored_and_leaves_nothing(rig, rollouts, scratch):
    rollouts = replace(rollouts, agent=ShellAgent(AgentSettings(command_seconds=600)), pools=Pools(workspaces=4))
    rig.engine.script, rig.engine.default = ["done"], "sleep 543"
    before, held = set(psutil.Process().children(recursive=True)), Held()
    scoring = asyncio.create_task(rollouts.run([replace(QUICK, verifiers=(held,))], 1, SEEDED, {}))
    await until(lambda: held.waiting)
    others = asyncio.create_task(rollouts.run([replace(QUICK, environment=held), *[QUICK] * 9], 1, SEEDED, {}))
    await until(lambda: held.waiting == 2 and set(psutil.Process().children(recursive=True)) - before)
    for run in (scoring, others):
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
    endings = {(trace.episode.status, trace.episode.detail, trace.scores) for trace in traces(rig)}
    assert endings == {("error", "it was cancelled", ())}
    assert (list(scratch.iterdir()), set(psutil.Process().children(recursive=True)) - before) == ([], set())


async def test_an_outside_agent_that_times_out_keeps_its_calls_and_is_scored_on_what_it_left(rig, rollouts):
    ask = """import os, urllib.request as u
body = b'{"model":"m","messages":[{"role":"user","content":"hi"}]}'
u.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
"""
    command = ("sh", "-c", 'touch a; python -S -c "$0"; sleep 600', ask)
    await replace(rollouts, agent=CommandAgent(AgentSettings(command=command, seconds=4))).run([QUICK], 1, SEEDED, {})
    [trace] = traces(rig)
    assert (trace.episode.status, reward(trace), len(samples(trace))) == ("timeout", 1, 1)
