import random
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltap.core.errors import RolltapError
from rolltap.orchestrator.config import load_config
from rolltap.traces.types import Call, Episode, Score, Trace
from rolltap.trainer.advantages import advantages, build_batch, with_ties_broken
from rolltap.trainer.algorithms import choose_algorithm
from rolltap.trainer.data.live import shuffled


def trace(name, value, group="g", chains=1, status="done"):
    calls = [
        Call(call_id=f"{name}{n}", episode_id=name, prompt_ids=(1, n), sampled_ids=(5, 6), logprobs=(-1.0, -1.0))
        for n in range(chains)
    ]
    return Trace(Episode(episode_id=name, group_id=group, status=status), tuple(calls), (Score(value=value),))


def weights(batch):
    return [(row.sample.episode_id, round(row.advantage, 2)) for row in batch.trained]


def test_an_episode_counts_once_however_many_chains_it_has():
    batch = build_batch([trace("a", 1, chains=3), trace("b", 0)])
    assert weights(batch) == [("a", 0.71)] * 3 + [("b", -0.71)]
    assert batch.tokens == 8


def test_an_unscored_episode_is_out_of_the_baseline_and_the_denominator():
    batch = build_batch([trace("a", 1), trace("b", 0), trace("c", None), trace("d", 0, status="error")])
    assert (weights(batch), batch.tokens) == ([("a", 0.71), ("b", -0.71)], 4)


def test_a_tied_group_is_counted_and_not_trained():
    batch = build_batch([trace("a", 0.1), trace("b", 0.1), trace("c", 0.1), trace("d", 1, "h"), trace("e", 0, "h")])
    assert (batch.groups, batch.tied_groups, [name for name, _ in weights(batch)]) == (2, 1, ["d", "e"])


def test_the_control_deals_a_groups_own_advantages_out_at_random():
    traces = [trace("a", 1), trace("b", 0), trace("c", 0), trace("d", 1, "h"), trace("e", 1, "h")]
    dealt = [weights(build_batch(shuffled(traces, random.Random(seed)))) for seed in range(30)]
    assert {tuple(sorted(value for _, value in rows)) for rows in dealt} == {(-0.58, -0.58, 1.15)}
    assert {max(rows, key=lambda row: row[1])[0] for rows in dealt} == {"a", "b", "c"}


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=16))
def test_advantages_sum_to_zero_and_keep_the_order(rewards):
    values = advantages(rewards)
    assert sum(values) == pytest.approx(0, abs=1e-6)
    assert [value for _, value in sorted(zip(rewards, values, strict=True))] == sorted(values)


@given(st.lists(st.tuples(st.sampled_from([0, 1e-3, 0.5, 1]), st.floats(-1e6, 1e6)), min_size=2, max_size=8))
def test_a_lower_tier_orders_ties_and_never_outranks_a_higher_one(pairs):
    scores = [[Score(tier="tests", value=high), Score(tier="self", value=low)] for high, low in pairs]
    weights = with_ties_broken(advantages([high for high, _ in pairs]), scores)
    for (one, first), (other, second) in combinations(zip(pairs, weights, strict=True), 2):
        assert (one < other, one == other) == (first < second, first == second)


def test_a_group_that_ties_in_the_deciding_tier_gets_only_a_small_push():
    scores = [[Score(tier="tests", value=0.0), Score(tier="self", value=low)] for low in (0.0, 1.0)]
    assert with_ties_broken(advantages([0, 0]), scores) == [-0.1, 0.1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Mine(rolltap.GRPO):\n    def advantages(self, rewards): return [1]", "returned 1 values for 2 rewards"),
        ("class Mine: ...", "must take one argument, the run's config"),
        ("def Mine(rewards): return rewards", "subclass rolltap.GRPO"),
    ],
)
def test_a_mistake_in_a_users_algorithm_is_named(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(f"import rolltap\n{source}")
    config = load_config("smoke", [f"train.algorithm={tmp_path}/mine.py:Mine"])
    with pytest.raises(RolltapError, match=message):
        choose_algorithm(config).batch([trace("a", 1), trace("b", 0)])
