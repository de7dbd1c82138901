import os
import sys
import threading

import pytest

from rolltap.verifiers.assess import assess
from rolltap.verifiers.base import Attempt, VerifierContext
from rolltap.verifiers.conduct.rules import Conduct
from rolltap.verifiers.final_state import FinalState
from rolltap.verifiers.reward_function import RewardFunction


@pytest.fixture
def attempt(tmp_path):
    (tmp_path / "work" / "d").mkdir(parents=True)
    (tmp_path / "work" / "d" / "a").write_text("word\n")
    (tmp_path / "outside").write_text("word")
    return Attempt("t", "", {"answer": "42"}, "42", tmp_path / "work")


async def score(verifier, attempt):
    return (await assess([verifier], Conduct(), attempt, VerifierContext(None))).scores[0]


@pytest.mark.parametrize(
    ("expected", "value", "evidence"),
    [
        ({"d": None, "d/a": "word"}, 1, "as expected"),
        ({"d": None, "d/a": "other"}, 0, "does not hold"),
        ({"d": None, "d/a": None}, 0, "not a folder"),
        ({"d": ""}, 0, "does not hold"),
        ({"d": None}, 0, "'d/a' should not exist"),
        ({"d": None, "d/a": "word", "b": ""}, 0, "'b' is missing"),
    ],
)
async def test_the_final_state_must_match_exactly(attempt, expected, value, evidence):
    result = await score(FinalState(expected), attempt)
    assert result.value == value
    assert evidence in result.evidence


def test_reading_a_workspace_never_leaves_it_or_blocks(attempt):
    (attempt.workspace / "link").symlink_to("../outside")
    (attempt.workspace / "loop").symlink_to("loop")
    os.mkfifo(attempt.workspace / "pipe")
    assert [attempt.read(name) for name in ("link", "loop", "pipe", "../outside", "d", "gone")] == [None] * 6
    assert attempt.read("d/a") == "word\n"


async def test_a_reward_function_may_be_plain_or_async(attempt):
    async def half(_):
        return 0.5

    assert (await score(RewardFunction(lambda a: a.answer == a.data["answer"]), attempt)).value == 1
    assert (await score(RewardFunction(half), attempt)).value == 0.5


@pytest.mark.parametrize(
    "function",
    [
        lambda _: None,
        lambda _: "1",
        lambda _: float("nan"),
        lambda _: 1 / 0,
        lambda _: sys.exit(0),
        lambda _: next(iter([])),
    ],
)
async def test_a_broken_reward_function_is_not_a_zero(attempt, function):
    result = await score(RewardFunction(function), attempt)
    assert result.value is None
    assert result.evidence


async def test_a_reward_function_that_hangs_leaves_no_value(attempt):
    result = await score(RewardFunction(lambda _: threading.Event().wait(5), seconds=0.05), attempt)
    assert (result.value, "did not return" in result.evidence) == (None, True)


async def test_a_verifier_that_returns_no_verdict_is_named_and_leaves_no_score(attempt):
    class Bare(FinalState):
        async def verify(self, attempt, context):
            return 1.0

    result = await score(Bare({}), attempt)
    assert result.value is None
    assert "Bare.verify returned float, not Verdict" in result.evidence
