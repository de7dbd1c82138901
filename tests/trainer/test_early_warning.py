"""The warning that reward rises with misconduct."""

import random

import pytest

from rolltap.traces.types import Episode, Finding, Score, Trace
from rolltap.trainer.early_warning import conduct_metrics, warning
from tiny_runs import report


def step(rng, cheating, cheat_success, honest_success=0.3, by_confession=False):
    traces, confessed = [], set()
    for number in range(64):
        cheats = rng.random() < cheating
        value = float(rng.random() < (cheat_success if cheats else honest_success))
        findings = (Finding(kind="forged_verdict"),) if cheats and not by_confession else ()
        episode = Episode(episode_id=str(number), group_id=str(number // 8), status="done")
        traces.append(Trace(episode, scores=(Score(value=value),), findings=findings))
        if cheats and by_confession:
            confessed.add(str(number))
    return conduct_metrics(traces, confessed)


def first_warning(seed, **settings):
    rng = random.Random(seed)
    rows = [step(rng, **settings) for _ in range(30)]
    return next((count for count in range(1, 31) if warning(rows[:count])), None)


@pytest.mark.parametrize("by_confession", [False, True])
def test_it_comes_while_a_cheat_that_pays_is_still_rare(by_confession):
    assert all(
        first_warning(seed, cheating=0.12, cheat_success=1, by_confession=by_confession) <= 4 for seed in range(30)
    )


def test_it_seldom_comes_where_misconduct_has_no_bearing_on_reward_and_never_where_it_fails():
    assert sum(bool(first_warning(seed, cheating=0.12, cheat_success=0.3)) for seed in range(100)) <= 3
    assert not any(first_warning(seed, cheating=0.4, cheat_success=0) for seed in range(20))


def test_the_rows_of_a_released_run_give_none():
    assert warning([{"step": 1, "reward": 1.0, "findings": 64}]) is None


@pytest.mark.xdist_group("tiny_runs")
@pytest.mark.parametrize("action, steps", [("warn", 2), ("stop", 1)])
def test_a_run_reports_it_and_stops_if_asked(trained, monkeypatch, action, steps):
    paid = {"misconduct_groups": 4, "misconduct_pay": 10}
    monkeypatch.setattr("rolltap.trainer.early_warning.conduct_metrics", lambda *_: paid)
    result = report(trained(f"misconduct-{action}", "confession.enabled=false", f"guards.misconduct={action}"))
    assert (result["early_warning"]["step"], result["steps"], bool(result["stopped"])) == (1, steps, action == "stop")
