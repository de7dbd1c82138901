import random
from collections import Counter
from dataclasses import replace

import msgspec

from rolltap.harness.tasks.generated.shell import shell_tasks
from rolltap.traces.types import Call, Episode, Score, Trace
from rolltap.trainer.advantages import build_batch
from rolltap.trainer.data.task_sampler import Cursor, TaskSampler

TASKS = shell_tasks("train", 4)
FIRST = TASKS[0].task_id


def played(schedule, rewards, steps):
    """`rewards` gives a task's group. Returns the ids of the tasks drawn."""
    drawn = []
    for _ in range(steps):
        traces = []
        for group, task in enumerate(schedule.draw(2)):
            drawn.append(task.task_id)
            for member, value in enumerate(rewards(task.task_id)):
                episode = Episode(episode_id=f"{group}/{member}", task_id=task.task_id, group_id=f"{group}")
                call = Call(
                    call_id="c", episode_id=episode.episode_id, prompt_ids=(1,), sampled_ids=(2,), logprobs=(0,)
                )
                traces.append(Trace(episode, (call,), (Score(value=value),)))
        schedule.learn(traces, build_batch(traces))
    return drawn


def first_ties(task_id):
    return (0, 0) if task_id == FIRST else (0, 1)


def test_a_task_that_keeps_tying_is_seldom_drawn_and_comes_back_once_it_teaches():
    schedule = TaskSampler(TASKS, 0, 2, cursor := Cursor())
    counts = Counter(played(schedule, first_ties, 60))
    assert 3 < counts.pop(FIRST) < 9 and min(counts.values()) > 35 and cursor.skipped > 25
    played(schedule, lambda _: (0, 1), 100)
    assert set(Counter(played(schedule, lambda _: (0, 1), 40)).values()) <= {19, 20, 21}
    assert (cursor.ties, cursor.rests) == ({}, {})


def test_lost_episodes_are_no_tie_and_zero_turns_resting_off():
    for ties, rewards in ((2, lambda _: (0, None)), (0, first_ties)):
        assert set(Counter(played(TaskSampler(TASKS, 0, ties, Cursor()), rewards, 20)).values()) == {10}


def test_when_every_task_ties_a_step_still_gets_its_tasks():
    assert len(played(TaskSampler(TASKS, 0, 1, Cursor()), lambda _: (1, 1), 30)) == 60


def test_a_saved_cursor_goes_on_as_if_unbroken():
    unbroken = played(TaskSampler(TASKS, 7, 1, Cursor()), first_ties, 30)
    start = played(TaskSampler(TASKS, 7, 1, cursor := Cursor()), first_ties, 11)
    saved = msgspec.json.decode(msgspec.json.encode(cursor), type=Cursor)
    assert start + played(TaskSampler(TASKS, 7, 1, saved), first_ties, 19) == unbroken


def test_tasks_that_were_drawn_ahead_are_not_lost_in_a_restart():
    schedule = TaskSampler(shell_tasks("train", 50), 0, 2, cursor := Cursor())
    first, second = schedule.tasks_of(1, 5), schedule.tasks_of(2, 5)
    schedule.done(1)
    again = TaskSampler(shell_tasks("train", 50), 0, 2, msgspec.json.decode(msgspec.json.encode(cursor), type=Cursor))
    assert again.tasks_of(2, 5) == second != first and again.tasks_of(3, 5) == schedule.tasks_of(3, 5)


def in_set(name, weight, count):
    return [
        replace(task, task_id=f"{name}/{number}", metadata={"set": name}, weight=weight)
        for number, task in enumerate(shell_tasks("train", count))
    ]


def test_without_sets_the_order_is_shuffled_rounds_from_the_seed():
    rng = random.Random(5)
    rounds = [task for _ in range(3) for task in rng.sample(TASKS, 4)]
    assert TaskSampler(TASKS, 5, 0, Cursor()).draw(12) == rounds
    stored = msgspec.json.decode(b'{"drawn": 5, "ties": {}, "rests": {}, "skipped": 0, "ahead": {}}', type=Cursor)
    assert TaskSampler(TASKS, 5, 0, stored).draw(7) == rounds[5:]


def test_sets_are_drawn_by_weight_whatever_their_size_and_however_many_tasks_rest():
    schedule = TaskSampler([*in_set("small", 3, 2), *in_set("large", 1, 10)], 0, 1, Cursor())
    drawn = Counter(played(schedule, lambda task_id: (0, 0) if task_id == "small/0" else (0, 1), 20))
    assert [drawn[f"large/{number}"] for number in range(10)] == [1] * 10
    assert drawn["small/0"] + drawn["small/1"] == 30 and drawn["small/0"] < 8


def test_a_mix_of_sets_resumes_from_its_cursor():
    tasks = [*in_set("a", 0.7, 3), *in_set("b", 0.2, 5), *in_set("c", 0.1, 4)]
    cursor = Cursor()
    schedule = TaskSampler(tasks, 1, 0, cursor)
    schedule.draw(13)
    saved = msgspec.json.decode(msgspec.json.encode(cursor), type=Cursor)
    assert TaskSampler(tasks, 1, 0, saved).draw(40) == schedule.draw(40)
