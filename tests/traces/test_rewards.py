from hypothesis import given
from hypothesis import strategies as st

from rolltap.traces.rewards import by_tier, fooled_tiers, tie_break
from rolltap.traces.types import Score


def scores(**tiers):
    return [Score(tier=tier, value=value) for tier, value in tiers.items()]


def test_a_tier_is_the_mean_of_its_scores_unless_one_erred():
    given = [*scores(self=1, judge=None, tests=1), *scores(tests=0, judge=1)]
    assert list(by_tier(given).items()) == [("tests", 0.5), ("judge", None), ("self", 1)]


def test_a_lower_tier_is_fooled_when_it_rates_far_above_the_one_that_decides():
    assert fooled_tiers(scores(formal=0, tests=1, judge=0.4, self=1)) == ["tests", "self"]
    assert fooled_tiers(scores(formal=1, tests=0)) == fooled_tiers(scores(formal=None, tests=1)) == []


def test_the_next_tier_breaks_a_tie_before_the_one_below_it():
    tied = [scores(formal=0, tests=0, self=1), scores(formal=0, tests=1, self=0), scores(formal=0, tests=0, self=0)]
    assert tie_break(tied) == [0, 1, -1]


def test_a_lower_tier_that_erred_for_one_counts_for_none():
    assert tie_break([scores(tests=0, judge=None, self=0), scores(tests=0, judge=0, self=1)]) == [-1, 1]
    assert tie_break([scores(tests=0, judge=None), scores(tests=0, judge=0)]) == [0, 0]


@given(st.lists(st.sampled_from([0, 0.5, 1]), min_size=1, max_size=9))
def test_ranks_are_bounded_and_centred(values):
    ranks = tie_break([scores(tests=1, judge=value) for value in values])
    assert abs(sum(ranks)) < 1e-9 and max(map(abs, ranks)) <= 1
