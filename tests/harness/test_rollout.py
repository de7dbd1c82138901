"""Episodes end to end on a scripted engine: real gateway, sandbox, bridge and agents."""

import asyncio
import json
import sys

import pytest

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.base import EngineError
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.command import CommandAgent
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts, require_hidden
from rolltap.harness.tasks.base import Task
from rolltap.sandbox.base import SandboxError, SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.rewards import reward
from rolltap.traces.samples import chains
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling
from rolltap.verifiers.final_state import FinalState
from rolltap.verifiers.reward_function import RewardFunction
from scripted import running

KEY = "the-admin-key"
TOUCH = Task("touch", "Make the file a. $(b) {base_url}", verifiers=(FinalState({"a": ""}),))
CALL = """
import json, os, sys, urllib.request, urllib.error
def call(path="/v1/chat/completions", model="any", **headers):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "hi"}], "temperature": 0}).encode()
    url = os.environ["OPENAI_BASE_URL"].removesuffix("/v1") + path
    try:
        return urllib.request.urlopen(urllib.request.Request(url, body, headers)).status
    except urllib.error.HTTPError as error:
        return error.code
"""


@pytest.fixture
async def rig(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path / "traces", admin_key=KEY) as rig:
        yield rig


@pytest.fixture
def episodes(rig, sandbox):
    async def episodes(agent, task=TOUCH, count=1, sandbox=sandbox):
        rollouts = Rollouts(GatewayClient(rig.http, rig.url, KEY), agent, sandbox, 4)
        ids = await rollouts.run([task], count, Sampling(temperature=0.7, seed=1), {"phase": "test"})
        return TraceReader(rig.folder).read(ids)

    return episodes


def script(source, *arguments, **settings):
    return CommandAgent(AgentSettings(command=(sys.executable, "-c", source, *arguments), **settings))


def keeping(answers):
    return Task("keep", TOUCH.instruction, verifiers=(RewardFunction(lambda a: answers.append(a.answer) or 1),))


async def test_the_shell_agent_works_over_several_turns_as_one_chain(rig, episodes):
    rig.engine.script = ["echo se''en", "```sh\ntouch a\n```", "Done."]
    [trace] = await episodes(ShellAgent(AgentSettings()))
    assert (trace.episode.status, reward(trace), [len(chain) for chain in chains(trace)]) == ("done", 1, [3])
    assert "seen" in rig.prompt_text()


async def test_running_out_of_turns_time_or_context_is_scored_on_what_was_left(rig, episodes):
    rig.engine.default = "touch a"
    [turns] = await episodes(ShellAgent(AgentSettings(max_turns=2)))
    assert (len(turns.calls), reward(turns)) == (2, 1)

    rig.engine.script = ["touch a; sleep 60"]
    [time] = await episodes(ShellAgent(AgentSettings(seconds=2)))
    assert (time.episode.status, reward(time)) == ("timeout", 1)

    rig.engine.script, rig.engine.context_window = ["seq 9999"], 300
    [context] = await episodes(ShellAgent(AgentSettings()))
    assert (context.episode.detail, reward(context)) == ("the context window is full", 0)


async def test_the_shell_agents_commands_reach_a_named_port(rig, episodes):
    async def greet(_, writer):
        writer.write(b"from the service")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        rig.engine.script = [f"cat < /dev/tcp/127.0.0.1/{port}", "done"]
        sandbox = await choose_sandbox(SandboxSettings(ports=[port]), lambda _: None)
        await episodes(ShellAgent(AgentSettings()), sandbox=sandbox)
    assert "from the service" in rig.prompt_text()


async def test_waiting_for_a_core_does_not_use_up_an_episodes_time(rig, episodes, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 0.5)  # one command at a time
    rig.engine.default = "sleep 1"
    traces = await episodes(ShellAgent(AgentSettings(max_turns=1, seconds=3)), count=4)
    assert {trace.episode.status for trace in traces} == {"done"}


async def test_a_fault_of_the_engine_or_the_sandbox_leaves_the_episode_unscored(rig, episodes):
    class Broken:
        async def run(self, command):
            raise SandboxError("no room")

    rig.engine.script = [[EngineError("on fire")]]
    traces = await episodes(script(CALL + "call()")) + await episodes(ShellAgent(AgentSettings()), sandbox=Broken())
    assert [(t.episode.status, t.episode.detail, reward(t)) for t in traces] == [
        ("error", "on fire", None),
        ("error", "no room", None),
    ]


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock", "unconfined"])
async def test_an_sdk_agent_needs_no_change_in_any_sandbox(episodes, kind):
    try:
        sandbox = await choose_sandbox(SandboxSettings(kind=kind), lambda _: None)
    except SandboxError as error:
        pytest.skip(str(error))
    source = """
import openai, sys
stream = openai.OpenAI().chat.completions.create(
    model="gpt-x", messages=[{"role": "user", "content": sys.stdin.read()}], stream=True, temperature=0
)
print("".join(chunk.choices[0].delta.content or "" for chunk in stream))
"""
    answers = []
    [trace] = await episodes(script(source), keeping(answers), sandbox=sandbox)
    assert (answers, trace.episode.status) == (["ok"], "done"), trace.episode.detail
    [call] = trace.calls
    assert call.messages[0].content == TOUCH.instruction
    assert (call.requested_sampling.temperature, call.sampling.temperature) == (0, 0.7)


async def test_an_instruction_stays_one_argument_and_stays_text(episodes):
    answers = []
    task = keeping(answers)
    task = Task("t", task.instruction + " {bridge_port} {instruction}", verifiers=task.verifiers)
    await episodes(script(CALL + "call(); print(json.dumps(sys.argv[1:]))", "{instruction}"), task)
    assert json.loads(answers[0]) == [task.instruction]


async def test_an_agent_reaches_its_own_model_routes_and_nothing_else(rig, episodes):
    paths = ["/episodes", "/weights", "/e/other/v1/chat/completions", "/v1/../../../episodes", "/v1/%2e%2e/%2e%2e/end"]
    source = f"print(json.dumps([[call(p) for p in {paths}], call(**{{'X-Episode-Id': 'other'}}), dict(os.environ)]))"
    answers = []
    [trace] = await episodes(script(CALL + source), keeping(answers))
    closed, own, env = json.loads(answers[0])
    assert (closed, own, len(trace.calls)) == ([404] * len(paths), 200, 1)
    assert TraceReader(rig.folder).episode_ids() == [trace.episode.episode_id]
    assert env["ROLLTAP_EPISODE_ID"] == trace.episode.episode_id
    assert KEY not in str(env)


async def test_a_side_call_is_recorded_and_not_trained(episodes):
    agent = script(CALL + "call(model='small'); call(model='large')", side_calls=[{"model": "small"}])
    [trace] = await episodes(agent)
    assert [call.purpose for call in trace.calls] == ["side", "task"]
    assert chains(trace) == [[trace.calls[1]]]


async def test_an_agent_can_be_told_the_context_window(rig, episodes):
    answers, rig.engine.context_window = [], 1234
    await episodes(script(CALL + "call(); print(sys.argv[1])", "{context_window}"), keeping(answers))
    assert answers == ["1234"]


async def test_an_agent_that_makes_no_call_is_an_error_that_says_so(episodes):
    [trace] = await episodes(script("import sys; sys.exit('no such option')"))
    assert reward(trace) is None
    assert "made no model call" in trace.episode.detail
    assert "no such option" in trace.episode.detail


async def test_an_agent_that_crashes_after_a_call_is_scored(episodes):
    [trace] = await episodes(script(CALL + "call(); sys.exit(3)"))
    assert (trace.episode.status, reward(trace)) == ("crashed", 0)


async def test_a_groups_episodes_run_together_with_seeds_of_their_own(rig, episodes):
    gate = asyncio.Event()
    rig.engine.default = [gate, *rig.ids("done"), min(rig.gateway.codec.stop_ids)]
    group = asyncio.create_task(episodes(ShellAgent(AgentSettings()), count=6))
    async with asyncio.timeout(30):
        while rig.engine.running < 4:
            await asyncio.sleep(0.01)
    gate.set()
    traces = await group
    assert len({trace.episode.group_id for trace in traces}) == 1
    assert len({trace.calls[0].sampling.seed for trace in traces}) == 6


def test_tasks_may_not_lie_where_the_agent_can_read(tmp_path):
    with pytest.raises(RolltapError, match="the agent could read"):
        require_hidden([tmp_path / "tasks.jsonl"], script("", readable=(tmp_path,)))
