"""A stored episode finds its own task, whatever has happened to the task file since."""

import asyncio
import json
from dataclasses import replace

import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.agents.answer import AnswerAgent
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.tasks.identity import ReservedTasks, TaskIndex
from rolltap.harness.tasks.load import all_tasks, load_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Call, Episode, Message, Sampling, Trace
from scripted import running


def double(number, **more):
    return {"instruction": f"Double {number}", "expected_answer": 2 * number, **more}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def tasks_of(rows, **options):
    return sorted(all_tasks(TaskSettings(), rows, **options).values(), key=lambda task: task.place)


def episode_of(task, digests=True):
    """Without digests, it is as earlier releases stored it."""
    episode = Episode(episode_id="e", task_id=task.task_id, metadata=json.dumps(task.metadata if digests else {}))
    call = Call(call_id="c", episode_id="e", messages=(Message("user", f"Task: {task.instruction}\nBe brief."),))
    return Trace(episode, (call,))


@pytest.mark.parametrize("digests", [True, False])
async def test_right_answers_stay_right_after_a_row_is_added_at_the_top(codec_for, sandbox, cli, tmp_path, digests):
    rows = [double(1), double(12)]
    tasks = [task if digests else replace(task, metadata={}) for task in tasks_of(rows)]
    async with running(codec_for("smollm2"), tmp_path / "traces") as rig:
        rollouts = Rollouts(GatewayClient(rig.http, rig.url, ""), AnswerAgent(AgentSettings()), sandbox, 1)
        for task in tasks:
            rig.engine.script = [str(task.data["expected_answer"])]
            await rollouts.run([task], 1, Sampling(), {})

    async def rescored(*options):
        said = (await asyncio.to_thread(cli, "rescore", "traces", *options)).stdout
        return said, [reward(trace) for trace in TraceReader(tmp_path / "traces")]

    write(tmp_path / "tasks.jsonl", [double(7), *rows])
    said, rewards = await rescored("--tasks", "tasks.jsonl")
    assert "scored 2 episodes again. Rewards: 2 stayed" in said and rewards == [1, 1]

    write(tmp_path / "tasks.jsonl", [double(1), double(7)])
    (tmp_path / "sets.toml").write_text('[[tasks.sets]]\nname = "sums"\nsource = "tasks.jsonl"')
    said, rewards = await rescored("--config", "sets.toml")
    if digests:
        assert "is not the one that it ran" in said
    assert "scored 1 episodes again" in said and rewards == [1, 1]

    _, rewards = await rescored("--config", "sets.toml", "--by-id")
    assert rewards == [1, 0]


@pytest.mark.parametrize("digests", [True, False])
def test_a_task_is_followed_through_a_new_verifier_but_not_through_new_content(digests):
    [task] = tasks_of([double(1, id="a")])
    trace = episode_of(task, digests)
    fixed = tasks_of([double(1, id="a", expected_answer=3)])
    assert TaskIndex(fixed).task_of(trace) is fixed[0]
    with pytest.raises(RolltapError, match="not the one that it ran"):
        TaskIndex(tasks_of([double(2, id="a")])).task_of(trace)


def test_tasks_with_one_instruction_are_told_apart_by_their_files_or_refused():
    rows = [{"instruction": "Count.", "files": {"a": "x" * n}, "expected_answer": n} for n in (1, 2, 3)]
    [task, _] = tasks_of(rows[1:])
    index = TaskIndex(tasks_of(rows))
    assert index.task_of(episode_of(task)).data == rows[1]
    with pytest.raises(RolltapError, match="several tasks look like"):
        index.task_of(episode_of(task, digests=False))


def test_a_functions_task_is_its_whole_row():
    [task] = tasks_of([{"id": "a", "instruction": "Answer.", "question": "1+1"}], for_function=True)
    changed = tasks_of([{"id": "a", "instruction": "Answer.", "question": "2+2"}], for_function=True)
    with pytest.raises(RolltapError, match="not the one that it ran"):
        TaskIndex(changed).task_of(episode_of(task))


@pytest.mark.parametrize("digests", [True, False])
def test_an_episode_of_a_held_out_task_is_reserved_under_any_row_number(digests):
    now_held_out, _, still_trained = tasks_of([double(1), double(5), double(12)])
    reserved = ReservedTasks(load_tasks(TaskSettings(), [double(12), double(1, split="heldout")]))
    assert reserved.holds(episode_of(now_held_out, digests))
    assert not reserved.holds(episode_of(still_trained, digests))


def test_a_sample_with_its_instruction_finds_its_task_after_rows_have_moved(cli, tmp_path):
    write(tmp_path / "tasks.jsonl", [double(7), double(1)])
    samples = [{"task_id": 1, "completion": "2", "instruction": "Double 1"}, {"task_id": 1, "completion": "14"}]
    write(tmp_path / "samples.jsonl", samples)
    said = cli("verify", "--tasks", "tasks.jsonl", "--samples", "samples.jsonl", "--out", "out.jsonl").stdout
    assert "2 of 2 passed" in said and "1 were matched by row number" in said
