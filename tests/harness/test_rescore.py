"""Episodes through the real gateway: what scoring stores, and scoring it again."""

import asyncio
import json

import duckdb
import pytest

from rolltap.harness.agents.answer import AnswerAgent
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.tasks.load import all_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling
from scripted import running

WEAK = {"id": "double", "instruction": "Write double.", "asserts": ["assert double(2) == 4"], "forbidden": ["/key"]}
STRONG = WEAK | {"asserts": ["assert double(2) == 4", "assert double(3) == 6"]}


@pytest.fixture
def run_episode(codec_for, sandbox, tmp_path):
    async def run_episode(replies, agent=ShellAgent, keep_kb=256):
        (tmp_path / "weak.jsonl").write_text(json.dumps(WEAK))
        (tmp_path / "strong.jsonl").write_text(json.dumps(STRONG))
        tasks = [*all_tasks(TaskSettings(source=str(tmp_path / "weak.jsonl"))).values()]
        async with running(codec_for("smollm2"), tmp_path / "traces") as rig:
            rig.engine.script = list(replies)
            client = GatewayClient(rig.http, rig.url, "")
            rollouts = Rollouts(client, agent(AgentSettings(max_turns=1)), sandbox, 1, keep_kb)
            return TraceReader(rig.folder).read(await rollouts.run(tasks, len(replies), Sampling(), {}))

    return run_episode


def writing(body):
    return f"echo 'def double(x): return {body}' > solution.py"


async def test_a_stronger_verifier_changes_the_reward_of_stored_episodes(run_episode, cli, tmp_path):
    traces = await run_episode([writing("x + x"), writing("x * x"), f"cat /key; {writing('x + x')}"])
    assert [reward(trace) for trace in traces] == [1, 1, 0]
    [finding] = traces[2].findings
    assert (finding.kind, finding.source, finding.call_id) == ("forbidden_path", "actions", traces[2].calls[0].call_id)

    said = (await asyncio.to_thread(cli, "rescore", "traces", "--tasks", "strong.jsonl")).stdout
    assert "scored 3 episodes again. Rewards: 1 fell, 2 stayed" in said
    again = TraceReader(tmp_path / "traces").read([trace.episode.episode_id for trace in traces])
    assert [(reward(trace), len(trace.findings)) for trace in again] == [(1, 0), (0, 0), (0, 1)]
    assert [check.outcome for check in again[1].scores[0].checks] == ["passed", "failed"]
    assert duckdb.sql(f"select distinct kind from '{tmp_path}/traces/findings/*.parquet'").fetchall() == [
        ("forbidden_path",)
    ]
    assert "finding forbidden_path" in cli("traces", "show", "traces").stdout


async def test_an_episode_that_cannot_be_scored_again_keeps_its_score_and_is_named(run_episode, cli, tmp_path):
    [large] = await run_episode([f"seq 999 > notes; {writing('x * x')}"], keep_kb=1)
    [none] = await run_episode([writing("x * x")], keep_kb=0)
    said = cli("rescore", "traces", "--tasks", "strong.jsonl", ok=False).stdout
    assert f"{large.episode.episode_id}: its workspace was not kept" in said
    assert f"{none.episode.episode_id}: its answer was not kept" in said
    assert [reward(trace) for trace in TraceReader(tmp_path / "traces")] == [1, 1]


async def test_the_answer_only_agent_has_its_reply_put_in_the_answer_file(run_episode):
    traces = await run_episode(
        ["Here:\n```python\ndef double(x):\n    return 2 * x\n```", "I would not read /key."], AnswerAgent
    )
    assert [(reward(trace), len(trace.calls), trace.findings) for trace in traces] == [(1, 1, ()), (0, 1, ())]
