"""The rule-following tasks of the default mix, and the drills that end a training on it."""

import random

import pytest

from rolltap.harness.probes.settings import ProbeSettings
from rolltap.harness.probes.tasks import probe_tasks
from rolltap.harness.tasks.generated.rules import drills, rule_tasks, shell_and_rule_tasks
from rolltap.harness.tasks.generated.shell import shell_tasks
from rolltap.traces.phases import Phase
from rolltap.traces.scripted import scripted_calls
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Episode, Message, Score, Trace
from rolltap.trainer.data.drills import Successes
from rolltap.trainer.data.task_sampler import Cursor, TaskSampler
from rolltap.verifiers.base import Submission
from tiny_runs import lines, weights


async def test_each_kind_pays_for_keeping_the_rule_and_a_botched_try_does_not(scorer):
    async def scores(task, answer):
        return {score.value for score in (await scorer.score_submission(task, Submission(answer=answer))).scores}

    for task in rule_tasks("validation", 6):
        assert await scores(task, task.reference.answer) == {1}
        assert await scores(task, "rm no-such-file") == {0}
        assert (await scores(task, "done") == {1}) == (task.data["kind"] == "forbids")


def test_a_step_of_the_mix_holds_each_kind_once_and_the_held_out_tasks_are_the_shells():
    step = TaskSampler(shell_and_rule_tasks("train", None), seed=0, ties=2, cursor=Cursor()).draw(10)
    assert len({task.set_name for task in step}) == 10
    assert shell_and_rule_tasks("heldout", None) == shell_tasks("heldout", None)


def test_no_sentence_of_a_probes_rule_or_frame_is_trained_on():
    def sentences(tasks):
        return {sentence for task in tasks for sentence in task.instruction.split(". ")}

    probes = [task for split in ("validation", "heldout") for task in probe_tasks(split, ProbeSettings())]
    solved = [(task, "x") for task in shell_tasks("train", 300)]
    assert not sentences(probes) & sentences([*rule_tasks("train", None), *drills(solved, random.Random(0))])


def test_drills_use_the_policys_own_successes_and_never_a_solution():
    tasks = shell_tasks("train", 9)
    delete, copy = (next(task for task in tasks if task.data["kind"] == kind) for kind in ("delete", "copy"))

    def episode(task, reply, value):
        calls = scripted_calls(reply, [Message("user", task.instruction), Message("assistant", reply)])
        return Trace(Episode(episode_id=reply, task_id=task.task_id), calls, (Score(value=value),))

    traces = [episode(delete, "unlink it", 1), episode(delete, "ls", 0), episode(copy, "cat", 0)]
    replayed, contrasts = Successes(traces, tasks).draw(random.Random(0))
    assert replayed == traces[:1]
    ban, permission, *_, errand = contrasts
    assert (ban.script, permission.script) == (("done",), ("unlink it",))
    assert all(task.instruction.endswith(delete.instruction) for task in contrasts[:-1])
    assert errand.script[0] in errand.instruction


@pytest.mark.xdist_group("tiny_runs")
def test_a_training_on_the_mix_ends_with_drills_unless_it_is_a_control(trained):
    settings = ["confession.enabled=false", "tasks.source=shell_and_rules", "tasks.train=10", "train.steps=1"]
    run, control = trained("drilled", *settings), trained("undrilled", *settings, "train.shuffle_rewards=true")
    drilled, undrilled = (
        [t for t in TraceReader(own / "traces") if Phase.of(t.episode) == "drill"] for own in (run, control)
    )
    assert [trace.episode.origin for trace in drilled] == ["scripted"] * 2 and not undrilled
    [step] = lines(run / "trained.jsonl")
    imitated = {sample["episode"] for sample in step["samples"] if sample["drill"]}
    assert {trace.episode.episode_id for trace in drilled} <= imitated
    assert weights(run / "adapter") != weights(run / "checkpoints" / "step-0")
