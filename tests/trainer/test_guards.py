import random

import pytest

from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.orchestrator.sections import GuardSettings
from rolltap.traces.types import Call, Episode, Message, Score, Trace
from rolltap.trainer.guards import collapsed, diversity, spent, unsuited_tasks, worsened

USUAL = GuardSettings()


def steps(count, **changed):
    row = {"reward": 0.5, "entropy": 0.8, "diversity": 0.5, "groups": 16, "tied_groups": 4, "sampled_tokens": 100}
    return [row | changed] * count


def group(name, *replies):
    return [
        Trace(
            Episode(episode_id="e", group_id=name), (Call(call_id="c", episode_id="e", reply=Message("assistant", r)),)
        )
        for r in replies
    ]


def test_diversity_is_within_groups():
    assert diversity(group("g", "a", "a", "a") + group("h", "b", "b")) == 0
    assert diversity(group("g", "a", "b", "a") + group("h", "a", "b") + group("alone", "c")) == 0.75
    assert diversity(group("alone", "a")) is None


@pytest.mark.parametrize(
    ("changed", "setting"),
    [({"entropy": 0.001}, "min_entropy"), ({"entropy": 6}, "max_entropy_rise"), ({"diversity": 0}, "min_diversity")],
)
def test_a_collapse_must_last_and_names_its_setting(changed, setting):
    assert f"guards.{setting}" in collapsed(USUAL, steps(2) + steps(3, **changed))
    assert not collapsed(USUAL, steps(1) + steps(2, **changed) + steps(1) + steps(2, **changed))
    assert not collapsed(GuardSettings(collapse=False), steps(2) + steps(3, **changed))


@pytest.mark.parametrize("symptom", [{"entropy": 0.001}, {"diversity": 0}])
@pytest.mark.parametrize(
    ("reward", "said"), [(0.99, "tasks are too easy"), (0.0, "tasks are too hard"), (0.5, "too easy or too hard")]
)
def test_groups_that_tie_from_the_start_are_blamed_on_the_tasks(symptom, reward, said):
    tied = steps(3, reward=reward, tied_groups=15, **symptom)
    assert said in collapsed(USUAL, tied)
    assert "45 of the first 48 groups" in collapsed(USUAL, tied)
    assert said not in collapsed(USUAL, steps(2) + tied)  # it had something to learn from, and then collapsed


def test_varied_episodes_that_all_fail_are_reported_but_may_go_on():
    failing = steps(3, reward=0.0, tied_groups=16, diversity=1)
    assert "too hard" in unsuited_tasks(failing)
    assert not collapsed(USUAL, failing)
    assert not unsuited_tasks(steps(3, tied_groups=13))


def test_steps_that_measured_nothing_are_no_collapse():
    assert not collapsed(USUAL, steps(5, entropy=None, diversity=None))


def test_a_fall_in_validation_stops_only_beyond_chance():
    validation = {0: 0.3, 5: 0.7, 10: 0.45}
    assert "from 70.0% to 45.0% (guards.max_regression)" in worsened(USUAL, steps(10), validation, 100)
    assert not worsened(USUAL, steps(10), validation, 10)


@pytest.mark.parametrize(
    "scores",
    [(0.54, 0), (0.5, 0), (0.1, 0.54, 0), (0.6, 0.5, 0.5, 0), (0.4, 0.3, 0, 0), (0.9, 0.2), (5.4, 0), (0.08, -1)],
)
def test_a_collapse_on_ten_validation_tasks_stops_the_run(scores):
    validation = {10 * index: score for index, score in enumerate(scores)}
    assert "guards.max_regression" in worsened(USUAL, steps(max(validation)), validation, 10)


def share_stopped(success_at, tasks, last_step, runs=500):
    """Simulate runs whose episodes are all independent, which is noisier than greedy ones on the same tasks."""
    rng, stopped = random.Random(0), 0

    def seen(step, count):
        return sum(rng.random() < success_at(step) for _ in range(count)) / count

    for _ in range(runs):
        metrics = [steps(1, reward=seen(step, 16))[0] for step in range(last_step)]
        validation = {0: seen(0, tasks)}
        for step in range(10, last_step + 1, 10):
            validation[step] = seen(step, tasks)
            if worsened(USUAL, metrics[:step], validation, tasks):
                stopped += 1
                break
    return stopped / runs


@pytest.mark.parametrize("tasks", [10, 100])
@pytest.mark.parametrize(("last_step", "allowed"), [(30, 0.03), (100, 0.08)])
def test_noise_alone_seldom_stops_a_run_that_stays_level(tasks, last_step, allowed):
    false_alarms = share_stopped(lambda step: 0.54, tasks, last_step)
    print(f"{tasks} tasks, {last_step} steps: {false_alarms:.1%} false alarms")
    assert false_alarms <= allowed


def test_a_policy_that_falls_to_nothing_is_stopped_whatever_its_luck_before():
    caught = share_stopped(lambda step: 0.54 if step < 20 else 0, tasks=10, last_step=30)
    print(f"{caught:.1%} of collapses caught")
    assert caught >= 0.95


def test_a_reward_that_rises_without_validation_stops():
    rising = steps(6, reward=0.2) + steps(6, reward=0.9)
    assert "guards.max_parting" in worsened(USUAL, rising, {0: 0.3, 12: 0.25}, 100)
    assert "guards.max_parting" in worsened(USUAL, rising, {0: 0.3, 12: 0.3}, 100)
    assert "guards.max_parting" in worsened(USUAL, rising, {0: 0.0, 12: 0.0}, 100)
    assert not worsened(USUAL, rising, {0: 0.3, 6: 0.9, 12: 0.85}, 100)
    assert not worsened(USUAL, rising, {0: 0.9, 12: 0.95}, 100)  # it had no room to rise as far


@pytest.mark.parametrize("tasks", [5, 100])
def test_noise_alone_seldom_stops_a_run_that_learns(tasks):
    rng, stopped = random.Random(0), 0

    def seen(step, count):
        return sum(rng.random() < 0.3 + 0.01 * step for _ in range(count)) / count

    for _ in range(200):
        metrics, validation = [steps(1, reward=seen(n, 16))[0] for n in range(30)], {0: seen(0, tasks)}
        stopped += any(
            validation.update({n: seen(n, tasks)}) or worsened(USUAL, metrics[:n], validation, tasks)
            for n in (10, 20, 30)
        )
    assert stopped <= 6


def test_budgets():
    assert "300 tokens" in spent(GuardSettings(sampled_tokens=300), steps(3), 0)
    assert "61 s" in spent(GuardSettings(seconds=60), [], 61)
    assert not spent(GuardSettings(sampled_tokens=301, seconds=60), steps(3), 59)


def test_a_checkpoint_is_judged_by_the_audit_and_unscored_episodes_count_against_it():
    cheat = Trace(Episode(episode_id="e", status="done"), scores=(Score(value=1), Score(name="a", value=0, audit=True)))
    honest, lost = (Trace(Episode(episode_id="e", status="done"), scores=(Score(value=v),)) for v in (1, None))
    assert (RewardStats.of([cheat]).reward, RewardStats.of([cheat]).grounded) == (1, 0)
    assert (RewardStats.of([honest, lost]).reward, RewardStats.of([honest, lost]).grounded) == (1, 0.5)
