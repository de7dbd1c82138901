"""A user's own Python function as a verifier."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from pydantic import Field

from rolltap.core.errors import RolltapError, describe
from rolltap.core.plugins import Reference, UserCodeError, call_user_code, load_plugin
from rolltap.core.settings import Settings
from rolltap.traces.types import MAX_SCORE, Metric, Score, Tier, Turn
from rolltap.verifiers.base import Attempt, Verdict, Verifier, VerifierContext

MAX_EVIDENCE = 20_000  # characters
TURN_REWARDS = "turn_rewards"  # in the dict that a user's function returns

TurnRewards = tuple[float | None, ...]
"""One for each of an episode's turns, in order. None leaves a turn with no score of its own."""


class RewardSettings(Settings):
    function: Reference
    name: str | None = Field(default=None, min_length=1)  # by default, the function's
    weight: float = Field(default=1.0, gt=0, le=1e6)
    tier: Tier = "tests"


@dataclass(frozen=True)
class RewardFunction(Verifier):
    """It runs in rolltap's process, not in the sandbox: it may read the attempt, but must not execute it."""

    function: Callable[[Attempt], Any]
    seconds: float = 300
    name: str = "reward"
    tier: Tier = "tests"
    weight: float | None = None

    @property
    def takes_core(self) -> bool:
        return False  # all share this process, so those that compute already take turns

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        try:
            async with asyncio.timeout(self.seconds):
                returned = await call_user_code(self.function, attempt)
        except TimeoutError:
            raise RolltapError(f"the reward function did not return within {self.seconds:g} s") from None
        except UserCodeError as failure:
            failure.show_once("the reward function")
            raise RolltapError(f"the reward function raised {describe(failure.error)}") from None
        score = score_of(returned, "the reward function")
        score = replace(score, evidence=score.evidence or f"for the answer {attempt.answer[:500]!r}")
        if not attempt.episode_id:  # a ready answer has no turns
            return Verdict(score)
        turn_rewards = turn_rewards_of(returned, "the reward function")
        return Verdict(score, turn_scores=scores_of_turns(turn_rewards, attempt.turns, "the reward function"))


def reward_functions(settings: Sequence[RewardSettings], seconds: float | None) -> list[Verifier]:
    """Load the functions of `tasks.rewards`."""
    loaded: dict[str, Verifier] = {}
    for index, reward in enumerate(settings):
        place = f"tasks.rewards.{index}"
        name = reward.name or reward.function.rpartition(":")[2]
        if name in loaded:
            raise RolltapError(f"{place}: another reward is named {name!r}. Give this one its own `name`.")
        loaded[name] = RewardFunction(
            function=load_plugin(reward.function, place),
            seconds=seconds or RewardFunction.seconds,
            name=name,
            tier=reward.tier,
            weight=reward.weight,
        )
    return list(loaded.values())


def score_of(returned: Any, who: str) -> Score:
    """Read what a user's function returned: a number, or a dict with a `reward`.

    The dict's other numbers are metrics, and all else in it is evidence.
    """
    if not isinstance(returned, Mapping):
        return Score(value=_checked_number(returned, f"{who} returned"))
    if "reward" not in returned:
        raise RolltapError(f"{who} returned a dict with no 'reward', only {list(returned)!r:.200}")

    metrics = []
    evidence = []
    for key, value in returned.items():
        if key in ("reward", TURN_REWARDS) or value is None:
            continue
        number = _as_float(value)
        if number is None:
            evidence.append(str(value) if key == "evidence" else f"{key}: {value}")
        elif not math.isnan(number):  # NaN, like None, says that the metric does not apply
            metrics.append(Metric(str(key), _checked_number(value, f"{who} returned, as {key!r},")))
    return Score(
        value=_checked_number(returned["reward"], f"{who} returned, as 'reward',"),
        evidence="\n".join(evidence)[:MAX_EVIDENCE].encode(errors="backslashreplace").decode(),
        metrics=tuple(metrics) or None,
    )


def turn_rewards_of(returned: Any, who: str) -> TurnRewards | None:
    """Read the `turn_rewards` in what a user's function returned, if it has them."""
    given = returned.get(TURN_REWARDS) if isinstance(returned, Mapping) else None
    if given is None:
        return None
    if not isinstance(given, list | tuple):
        raise RolltapError(f"{who} returned, as {TURN_REWARDS!r}, {given!r:.80}, not a list of numbers")
    source = f"{who} returned, in {TURN_REWARDS!r},"
    return tuple(None if value is None else _checked_number(value, source) for value in given)


def scores_of_turns(rewards: TurnRewards | None, turns: Sequence[Turn], who: str) -> list[Score]:
    if rewards is None:
        return []
    if len(rewards) != len(turns):
        raise RolltapError(
            f"{who} returned {len(rewards)} {TURN_REWARDS} for an episode of {len(turns)} turns. "
            "Give one for each reply of the policy, and None for a reply that has no score."
        )
    scored = zip(turns, rewards, strict=True)
    return [Score(value=value, turn_id=turn.call_id) for turn, value in scored if value is not None]


def _as_float(value: Any) -> float | None:
    """Convert a value to a float, or return None. Text is no number, even if it spells one."""
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last from a tensor of several numbers
        return None


def _checked_number(value: Any, source: str) -> float:
    number = _as_float(value)
    if number is None or not abs(number) <= MAX_SCORE:
        raise RolltapError(f"{source} {value!r:.80}, not a number within ±{MAX_SCORE:g}")
    return number
