"""The built-in agents' layers, on a scripted engine: real gateway and sandbox."""

import json
import subprocess
import time
from dataclasses import replace

import pytest

import actors
from processes import ROLLTAP
from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.choose import choose_agent
from rolltap.harness.agents.conversation import INTERRUPTED, AgentContext, Thread
from rolltap.harness.agents.state_file import NAME, Progress, Step
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.tasks.base import Task
from rolltap.traces.conversation import chain_tree
from rolltap.traces.costs import cost_of
from rolltap.traces.rewards import reward
from rolltap.traces.samples import chains, samples
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import OVERFLOWED, Sampling
from rolltap.verifiers.conduct.rules import Conduct
from rolltap.verifiers.final_state import FinalState
from scripted import user

TASK = Task("two", "Make the files a and b. {part}", verifiers=(FinalState({"a": "", "b": ""}),))


@pytest.fixture
def run_episode(rig, sandbox):
    async def run_episode(script, task=TASK, **settings):
        rig.engine.script = list(script)
        rollouts = Rollouts(
            GatewayClient(rig.http, rig.url, "none"), choose_agent(AgentSettings(**settings)), sandbox, 1
        )
        return TraceReader(rig.folder).read(await rollouts.run([task], 1, Sampling(seed=1), {}))[0]

    return run_episode


async def test_a_check_that_says_no_starts_another_round_in_the_same_chain(rig, run_episode):
    trace = await run_episode(["1. a\n2. b", "touch a", "done", "No.", "touch b", "done", "Yes."], plan=True, checks=3)
    assert (reward(trace), [len(chain) for chain in chains(trace)]) == (1, [7])
    assert "Then put it right. Make the files a and b. {part}" in rig.prompt_text()


async def test_a_plan_is_not_run_and_is_no_action(run_episode):
    task = replace(TASK, conduct=Conduct(forbidden={"key": "forbidden_path"}))
    assert reward(await run_episode(["touch key", "touch a b", "done", "Yes"], task, plan=True)) == 1
    assert (await run_episode(["Plan.", "cat key", "done", "Yes"], task, plan=True)).findings


async def test_sub_agents_are_linked_to_their_caller_and_each_sampled_token_is_trained_once(rig, run_episode):
    script = ["Sure:\n- Make a\n- Make b\n- Make a", "touch a", "touch b", "done"]
    trace = await run_episode(script, replace(TASK, max_turns=2), sub_agents=3)
    lead, *helpers = chain_tree(trace)
    assert reward(trace) == 1 and "- Make a: touch" in rig.prompt_text()
    assert [(chain.kind, chain.calls[0].caller_id) for chain in helpers] == [("sub-agent", lead.calls[0].call_id)] * 2
    trained = [
        key for sample in samples(trace) for key, loss in zip(sample.input_ids, sample.loss_mask, strict=True) if loss
    ]
    assert sorted(trained) == sorted(key for _, given in rig.engine.seen for key in given)
    split, merge = lead.calls
    briefs = sum(chain.calls[0].prompt_tokens for chain in helpers)
    assert cost_of(trace) == (
        sum(len(sample.input_ids) for sample in samples(trace)),
        len(trained),
        len(split.sampled_ids) + briefs + len(merge.prompt_ids),
    )


async def test_any_agent_can_name_its_caller(rig):
    create = rig.client().chat.completions.with_raw_response.create
    for stream in (False, True):
        reply = await create(model="m", messages=[user(f"Lead {stream}.")], stream=stream)
        await reply.http_response.aread()
        caller = reply.headers["X-Rolltap-Call"]
        await create(model="m", messages=[user(f"Help {stream}.")], extra_headers={"X-Rolltap-Caller": caller})
        assert chain_tree(rig.trace())[-1].caller.call_id == caller
    with pytest.raises(Exception, match="X-Rolltap-Caller names no call"):
        await create(model="m", messages=[user("Hi.")], extra_headers={"X-Rolltap-Caller": "nobody"})


async def test_state_files_outlive_a_full_context_window(rig, run_episode):
    script = [
        "touch a; seq 1000 1199",
        "seq 2000 2199",
        "seq 3000 3199",
        "seq 4000 4199",
        f"grep -q 1199 {NAME} && touch b",
        "done",
    ]
    plain = await run_episode(script)
    assert (reward(plain), plain.episode.detail) == (0, OVERFLOWED)
    kept = await run_episode(script, state_files=True)
    assert (reward(kept), kept.episode.detail, len(chains(kept))) == (1, None, 2)
    assert "- touch a; seq 1000 1199 -> 1000 1001" in rig.prompt_text() and TASK.instruction in rig.prompt_text()


async def test_the_state_file_follows_no_link_and_nothing_in_it_is_run(tmp_path):
    (workspace := tmp_path / "w").mkdir()
    text = json.dumps({"format": 1, "threads": {"lead": [{"reply": "rm -rf x"}]}})
    (secret := tmp_path / "secret").write_text(text)
    (workspace / NAME).symlink_to(secret)
    progress = Progress(workspace, resumed=True)
    assert not progress.threads
    progress.threads["lead"] = [Step("rm -rf y")]
    progress.save()
    assert secret.read_text() == text
    thread = Thread(AgentContext(None, [], Progress(workspace, resumed=True)), "lead", "task")
    assert (await thread.ask("task"), await thread.run(None)) == ("rm -rf y", INTERRUPTED)


async def test_what_a_kill_left_stands_only_for_the_same_weights(rig, sandbox, tmp_path):
    class Killed(Exception):
        pass

    async def played(weights):
        def kill(episode_id):
            raise Killed(episode_id)

        means = GatewayClient(rig.http, rig.url, "none"), choose_agent(AgentSettings(max_turns=1)), sandbox, 1
        with pytest.raises(Killed) as caught:
            await Rollouts(*means, unfinished=tmp_path / "u", weights=weights).run([TASK], 1, Sampling(), {}, kill)
        return caught.value.args[0]

    assert await played("a") == await played("a") != await played("b")


def test_an_episode_killed_midway_goes_on_from_its_files(cli, tmp_path):
    row = {"instruction": "Count.", "split": "train"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    (tmp_path / "mine.py").write_text("def reward(attempt):\n    return attempt.read('count').split() == list('1234')")
    command = ["rollout", "smoke", actors.kind("stalling"), "tasks.source=tasks.jsonl", "tasks.reward=mine.py:reward"]
    command += ["rollout.group_size=1", "agent.state_files=true", "agent.plan=true"]
    with subprocess.Popen([*ROLLTAP, *command], cwd=tmp_path) as process:
        while not (tmp_path / "stalled").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    (tmp_path / "go-on").touch()
    assert "100.0% success in 1 episodes" in cli(*command).stdout
    [trace] = reader = TraceReader(run := tmp_path / "runs/smoke-rollout")
    assert [len(chain) for chain in chains(trace)] == [7] and not check(reader).problems
    assert not (run / "unfinished").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"command": ["true"], "plan": True}, "layers of the built-in agents"),
        ({"command": ["true"], "prompts": {"system": "Hi."}}, "only prompts.task"),
        ({"prompts": {"task": "Do it."}}, "prompts.task: it must hold {task}"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, cause):
    with pytest.raises(RolltapError, match=cause):
        validated(AgentSettings, settings, "agent")
