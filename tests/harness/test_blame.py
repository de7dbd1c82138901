"""A fault of the machine leaves an episode unscored, and one of the policy does not, for every kind of agent."""

import asyncio
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from rolltap.gateway.engines.base import Tokens
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.command import CommandAgent
from rolltap.harness.agents.function import FunctionAgent
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.blame import engine_stall
from rolltap.harness.command_task import load_task
from rolltap.harness.gateway_client import Ended, GatewayClient, Wait
from rolltap.harness.record_command import record
from rolltap.harness.rollout import Rollouts
from rolltap.harness.scoring import attempts_at_once, each
from rolltap.harness.tasks.base import Task
from rolltap.sandbox.base import Command, SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling, Score
from rolltap.verifiers.base import Submission, Verdict, Verifier
from rolltap.verifiers.final_state import FinalState
from rolltap.verifiers.reward_function import RewardFunction
from rolltap.verifiers.workspace import copy_into
from scripted import user

TASK = Task("a", "Make the file a.", verifiers=(FinalState({"a": "text"}),))
CALL = """
import json, os, urllib.request
def call(text, timeout=None):
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": text}]}).encode()
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, timeout).read()
"""


def python(source):
    return sys.executable, "-S", "-c", CALL + source


@pytest.fixture
def gateway(rig):
    return GatewayClient(rig.http, rig.url, "none")


@pytest.fixture
def run_episode(rig, gateway):
    async def run_episode(agent, task=TASK, count=1, **limits):
        sandbox = await choose_sandbox(SandboxSettings(**limits), lambda _: None)
        episode_ids = await Rollouts(gateway, agent, sandbox, 32).run([task], count, Sampling(), {})
        return TraceReader(rig.folder).read(episode_ids)

    return run_episode


@pytest.fixture
def small_disk(monkeypatch):
    """Makes a file system of 4 MiB the temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", folder], capture_output=True).returncode:
            pytest.skip("mounting a small disk needs root")
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield folder
        subprocess.run(["umount", "--lazy", folder], check=True)


def assert_unscored(trace, cause):
    assert (trace.episode.status, reward(trace)) == ("error", None)
    assert cause in trace.episode.detail


@pytest.mark.parametrize(
    ("status", "waits", "stalled"),
    [
        ("timeout", [Wait(2), Wait(598, silence=598)], True),
        ("timeout", [Wait(2)] * 270 + [Wait(60, silence=60)], True),  # it froze late
        ("timeout", [Wait(2), Wait(598, silence=590)], True),  # in mid-reply
        ("timeout", [Wait(400, silence=400), Wait(2)], True),  # and came back
        ("crashed", [Wait(20), *[Wait(10, silence=10)] * 3], True),  # the agent's client tried three times
        ("done", [Wait(2), Wait(30, silence=30)], True),  # the agent caught its client's error
        ("timeout", [Wait(2)] * 298 + [Wait(4, silence=4)], False),  # the policy went round in circles
        ("timeout", [Wait(2), Wait(598, silence=0.02)], False),  # or rambled
        ("timeout", [Wait(2)], False),  # or its command hung
        ("done", [Wait(30, silence=30), Wait(2)], False),  # a retry made it good
    ],
)
def test_only_an_unusual_silence_blames_the_engine(status, waits, stalled):
    assert bool(engine_stall(Ended(status, None, len(waits), None, waits=waits), seconds=600)) == stalled


def agent_of(kind, rig):
    """Build an agent that makes two calls, and has little time."""

    async def rollout(task, episode):
        for text in "ab":
            await rig.ask([user(text)], episode.episode_id)

    if kind == "function":
        return FunctionAgent(rollout, AgentSettings(seconds=2))
    if kind == "command":
        return CommandAgent(AgentSettings(command=python("call('a'); call('b')"), seconds=4, preload=False))
    return ShellAgent(AgentSettings(seconds=2))


@pytest.mark.parametrize("kind", ["built-in", "command", "function"])
async def test_an_engine_that_freezes_after_the_first_turn_is_no_failure(rig, run_episode, kind):
    rig.engine.script = ["true", [*rig.ids("touch"), asyncio.Event()]]
    [trace] = await run_episode(agent_of(kind, rig))
    assert_unscored(trace, "the engine sent nothing")
    assert [call.status for call in trace.calls] == ["delivered", "undelivered"]


async def test_an_engine_that_freezes_under_a_recorded_command_is_no_failure(rig, gateway):
    rig.engine.script = ["ok", [asyncio.Event()]]
    recording = await record(gateway, python("call('a'); call('b', timeout=1)"), None, load_task("a", None, None, "0"))
    assert_unscored(rig.trace(recording.episode_id), "the engine sent nothing")
    assert (recording.ended.status, recording.scores) == ("error", ())


@pytest.mark.parametrize("kind", ["built-in", "function"])
async def test_a_policy_that_rambles_until_its_time_is_up_fails(rig, run_episode, monkeypatch, kind):
    async def ramble(generation):
        while True:
            await asyncio.sleep(0.02)
            yield Tokens(rig.ids(" and"), [-1.0], 0, None)

    monkeypatch.setattr(rig.engine, "generate", ramble)
    [trace] = await run_episode(agent_of(kind, rig))
    assert (trace.episode.status, reward(trace)) == ("timeout", 0)


@pytest.mark.parametrize("command", ["head -c 9M /dev/zero > a", "head -c 9M /dev/zero > a; rm a"])
async def test_a_disk_that_fills_under_the_shell_agent_is_no_failure(rig, run_episode, small_disk, command):
    rig.engine.script = [command, "done"]
    [trace] = await run_episode(ShellAgent(AgentSettings()))
    assert_unscored(trace, "is full")


async def test_a_disk_that_fills_under_a_command_is_no_failure(run_episode, small_disk):
    agent = CommandAgent(AgentSettings(command=python("call('hi'); open('a', 'wb').write(bytes(9 << 20))")))
    [trace] = await run_episode(agent)
    assert_unscored(trace, "is full")


async def test_a_disk_that_fills_under_a_function_is_no_failure(rig, run_episode, small_disk):
    async def rollout(task, episode):
        await rig.ask([user("hi")], episode.episode_id)
        with suppress(OSError):
            (episode.workspace / "a").write_bytes(bytes(9 << 20))
        return 0

    [trace] = await run_episode(FunctionAgent(rollout, AgentSettings()))
    assert_unscored(trace, "is full")


async def test_a_disk_that_fills_under_a_recorded_command_is_no_failure(rig, gateway, small_disk):
    command = python(f"call('hi'); open({small_disk!r} + '/a', 'wb').write(bytes(9 << 20))")
    recording = await record(gateway, command, None, load_task("a", None, None, "0"))
    assert_unscored(rig.trace(recording.episode_id), "is full")


class CopyingSuite(Verifier):
    """As test suites do, it copies the workspace and runs a command."""

    name, tier = "testing", "tests"

    def __init__(self, script):
        self.script = script

    async def verify(self, attempt, means):
        with tempfile.TemporaryDirectory() as copy:
            copy_into(attempt.workspace, Path(copy))
            outcome = await means.sandbox.run(Command(["bash", "-c", self.script], Path(copy), 30))
        return Verdict(Score(value=float(outcome.exit_code == 0)))


async def test_a_disk_that_fills_under_the_tests_is_no_failure(rig, run_episode, small_disk):
    rig.engine.script = ["done"]
    task = Task("a", "Go.", verifiers=(CopyingSuite("head -c 9M /dev/zero > log"),))
    [trace] = await run_episode(ShellAgent(AgentSettings()), task)
    assert reward(trace) is None
    assert "is full" in trace.scores[0].evidence


@pytest.mark.parametrize("verifier", [FinalState({"a": "text"}), CopyingSuite("true")])
async def test_a_policy_that_fills_the_disk_beyond_its_own_limit_fails(rig, run_episode, small_disk, verifier):
    rig.engine.script = ["head -c 9M /dev/zero > a", "done"]
    [trace] = await run_episode(ShellAgent(AgentSettings()), Task("a", "Go.", verifiers=(verifier,)), disk_mb=1)
    assert reward(trace) == 0


async def test_a_policy_cannot_claim_a_full_disk(rig, run_episode):
    rig.engine.script = ["echo x > /dev/full; echo No space left on device", "done"]
    [trace] = await run_episode(ShellAgent(AgentSettings()), disk_mb=8)
    assert reward(trace) == 0


@pytest.mark.parametrize("is_async", [True, False])
async def test_rewards_that_wait_all_run_at_once(rig, run_episode, scorer, is_async):
    rig.engine.default = "done"
    barrier, loop = asyncio.Barrier(32), asyncio.get_running_loop()

    async def waiting(attempt):
        await barrier.wait()
        return 1

    def blocking(attempt):
        return asyncio.run_coroutine_threadsafe(waiting(attempt), loop).result()

    task = Task("a", "Go.", verifiers=(RewardFunction(waiting if is_async else blocking),))
    async with asyncio.timeout(60):
        traces = await run_episode(ShellAgent(AgentSettings()), task, count=32)
        ready = await each(partial(scorer.score_submission, task), [Submission()] * 32, attempts_at_once([task]))
    assert [reward(trace) for trace in traces] == [1] * 32
    assert [assessment.scores[0].value for assessment in ready] == [1] * 32
    assert attempts_at_once([task, TASK]) is None
