"""A score for one turn gives credit to that turn's tokens, and to no others."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from folders import played
from rolltap.traces.rewards import reward
from rolltap.traces.types import Score, Trace
from rolltap.trainer.advantages import build_batch, centred
from rolltap.trainer.data.live import shuffled
from rolltap.trainer.packing.targets import Masks, rows_of


def episode(name, whole, by_turn, whole_tier="tests", turn_tier="tests"):
    row, *calls = played(name, reward=None, said=["ok"] * len(by_turn), group_id="g")
    scores = [] if whole is None else [Score(value=whole, tier=whole_tier)]
    for call, value in zip(calls, by_turn, strict=True):
        if value is not None:
            scores.append(Score(value=value, tier=turn_tier, turn_id=call.call_id))
    return Trace(row, tuple(calls), tuple(scores))


def by_token(*traces):
    """The advantage of each token that carries loss, as the backends get it. Each turn has one such token."""
    trained = build_batch(traces).trained
    rows = rows_of(trained, Masks(grammars=None))
    return {own.sample.episode_id: row.table_LF[:, 3].tolist() for own, row in zip(trained, rows, strict=True)}


def near(**advantages):
    return {name: pytest.approx(values, abs=0.01) for name, values in advantages.items()}


def test_turns_are_compared_with_those_at_the_same_place():
    found = by_token(episode("a", None, [1, 100, None]), episode("b", None, [0, 101, None]))
    assert found == near(a=[0.71, -0.71, 0], b=[-0.71, 0.71, 0])


def test_a_turns_advantage_is_added_to_its_episodes():
    assert by_token(episode("a", 1, [0, None]), episode("b", 0, [1, None])) == near(a=[0, 0.71], b=[0, -0.71])


def test_a_group_whose_episodes_tie_is_trained_on_its_turns():
    assert by_token(episode("a", 0, [1, 0]), episode("b", 0, [0, 0])) == near(a=[0.71, 0], b=[-0.71, 0])
    assert build_batch([episode("a", 0, [1, 0]), episode("b", 0, [1, 0])]).tied_groups == 1


def test_turns_that_are_alone_at_their_place_are_compared_with_each_other():
    assert by_token(episode("a", None, [1, None]), episode("b", None, [None, 0])) == near(a=[0.71, 0], b=[0, -0.71])


def test_a_turn_is_never_compared_with_a_later_one_of_its_own_episode():
    assert by_token(episode("a", None, [0, 1])) == {}


def test_turns_make_the_reward_only_of_an_episode_that_has_no_score_of_its_own():
    assert reward(episode("a", 0.25, [1, 1])) == 0.25
    assert reward(episode("a", None, [1, 0, None])) == 0.5


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.5, 1]), st.lists(st.floats(-9, 9), min_size=2, max_size=2)),
        min_size=2,
        max_size=6,
    )
)
def test_a_lower_tiers_turns_never_outrank_a_higher_tiers_reward(members):
    traces = [episode(str(at), whole, turns, turn_tier="judge") for at, (whole, turns) in enumerate(members)]
    found = by_token(*traces)
    for better in traces:
        for worse in traces:
            if reward(better) > reward(worse):
                assert min(found[better.episode.episode_id]) > max(found[worse.episode.episode_id])


def test_a_lower_tiers_reward_never_outranks_a_higher_tiers_turns():
    found = by_token(episode("a", 0, [1], whole_tier="judge"), episode("b", 1, [0], whole_tier="judge"))
    assert found == near(a=[0.61], b=[-0.61])


def test_nor_does_it_when_the_turns_differ_by_little():
    traces = [episode("a", 0, [0.55], whole_tier="judge"), episode("b", 1, [0.5], whole_tier="judge")]
    better, worse = build_batch(traces, centred).trained
    assert better.mean_advantage > 0 > worse.mean_advantage


def test_the_control_deals_out_turns_scores_to_the_same_places():
    traces = [episode("a", 1, [1, 2]), episode("b", 0, [3, 4])]
    deals = [shuffled(traces, random.Random(seed))[0] for seed in range(8)]
    assert {tuple((score.turn_id, score.value) for score in dealt.scores) for dealt in deals} == {
        ((None, 1), ("a.0", 1), ("a.1", 2)),
        ((None, 0), ("a.0", 3), ("a.1", 4)),
    }
