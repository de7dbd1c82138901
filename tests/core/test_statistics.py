"""The estimators against enumeration and published values, and the intervals' coverage by simulation."""

import random
from itertools import combinations, product
from math import prod
from statistics import fmean

import pytest

from rolltap.core.statistics import gain_interval, mean_interval, pass_at_k, rate_interval
from rolltap.orchestrator.estimates import differences, estimate_lines, estimates

TRIALS = 400  # a true coverage of 95% then shows as over 92%


def coverage(truth, draw):
    rng = random.Random(0)
    return fmean(low <= truth <= high for low, high in (draw(rng) for _ in range(TRIALS)))


def rate(rng, chance, samples):
    return sum(rng.random() < chance for _ in range(samples)) / samples


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    for n in range(1, 8):
        for passed, k in product(range(n + 1), range(1, n + 1)):
            assert pass_at_k(n, passed, k) == pytest.approx(fmean(min(s) < passed for s in combinations(range(n), k)))
    assert pass_at_k(5000, 1, 2500) == 0.5


@pytest.mark.parametrize("k", [1, 3, 6])
def test_pass_at_k_is_unbiased(k):
    outcomes = product([0, 1], repeat=6)
    expected = sum(prod(0.2 if hit else 0.8 for hit in hits) * pass_at_k(6, sum(hits), k) for hits in outcomes)
    assert expected == pytest.approx(1 - 0.8**k)


def test_known_intervals():
    assert rate_interval([0] * 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert rate_interval([1] * 10) == pytest.approx((0.7225, 1), abs=1e-4)
    assert rate_interval([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert rate_interval([0.5])[0] < 0.1
    assert gain_interval([0] * 8) == pytest.approx((-0.2772, 0.2772), abs=1e-4)
    assert mean_interval([1, 3]) == pytest.approx((2 - 12.706, 2 + 12.706))
    assert mean_interval([-1, 1] * 5) == pytest.approx((-2.262 / 3, 2.262 / 3), abs=1e-3)
    assert mean_interval([7.0]) is mean_interval([7.0, 7.0]) is None


@pytest.mark.parametrize("tasks", [3, 10, 40])
@pytest.mark.parametrize(("a", "b"), [(0.1, 2), (0.2, 0.2), (20, 20), (5, 0.3)])
def test_the_interval_of_a_rate_covers_it_however_tasks_differ(tasks, a, b):
    def draw(rng):
        return rate_interval([rate(rng, rng.betavariate(a, b), 4) for _ in range(tasks)])

    assert coverage(a / (a + b), draw) > 0.92


@pytest.mark.parametrize(("tasks", "samples", "gain"), [(5, 1, 0), (10, 4, 0.5), (40, 1, 0.1), (40, 4, 0.9)])
def test_the_paired_interval_covers_the_gain(tasks, samples, gain):
    def draw(rng):
        chances = [rng.betavariate(0.3, 0.3) for _ in range(tasks)]
        return gain_interval([rate(rng, p + gain * (1 - p), samples) - rate(rng, p, samples) for p in chances])

    assert coverage(gain / 2, draw) > 0.92


@pytest.mark.parametrize("tasks", [2, 8])
def test_the_interval_of_a_mean_covers_it_and_no_more(tasks):
    assert 0.92 < coverage(-30, lambda rng: mean_interval([rng.gauss(-30, 9) for _ in range(tasks)])) < 0.98


def test_samples_narrow_an_interval_only_if_they_tell_something_new():
    def width(rewards):
        low, high = estimates({str(task): values for task, values in enumerate(rewards)})["pass@1"].interval
        return high - low

    once = width([[0], [1]] * 20)
    assert width([[0] * 8, [1] * 8] * 20) == pytest.approx(once)
    assert width([[0, 1] * 4] * 40) < once / 2


def test_pairing_finds_a_gain_that_the_two_intervals_hide():
    theirs = {str(task): [task < 50] for task in range(100)}
    ours = {str(task): [task < 60] for task in range(100)}
    assert estimates(ours)["pass@1"].interval[0] < estimates(theirs)["pass@1"].interval[1]
    assert differences(ours, theirs)["pass@1"].interval[0] > 0


def test_a_task_counts_only_where_it_has_enough_scores():
    ours = {"a": [1, 0, 0], "b": [1], "c": [0, 0, 0]}
    found = estimates(ours)
    assert [(e.value, e.tasks) for e in found.values()] == [
        (pytest.approx(4 / 9), 3),
        (pytest.approx(1 / 3), 2),
        (0.5, 2),
    ]
    assert "over 2 of 3 tasks" in list(estimate_lines(found, 3))[-1]
    gains = differences(ours, {"a": [1, 1], "b": [1, 1], "d": [0, 0]})
    assert {name: e.tasks for name, e in gains.items()} == {"pass@1": 2, "pass@2": 1}


def test_other_rewards_get_a_mean_in_which_each_task_weighs_the_same():
    ours = {"a": [-2, -4, -3], "b": [5]}
    [(name, mean)] = estimates(ours).items()
    assert (name, mean.value, mean.interval) == ("mean_reward", 1, mean_interval([-3, 5]))
    assert differences(ours, {"a": [0], "b": [1]})["mean_reward"].value == 0.5
