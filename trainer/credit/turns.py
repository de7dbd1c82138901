"""Credit for single turns. A turn that has a score of its own adds an advantage to its own tokens. Pure functions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rolltap.traces.rewards import deciding_tier, of_turns, reward_of
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Call, Tier, Trace


class _ScoredTurn(NamedTuple):
    call_id: str
    episode_id: str
    tier: Tier | None
    place: int
    reward: float


def turn_advantages(
    group: Sequence[Trace], advantages: Callable[[list[float]], Sequence[float]]
) -> dict[Tier | None, dict[str, float]]:
    """Compare each scored turn with the turns at the same place in the group's other episodes.

    Gives the advantages by tier and call id. Turns that are alone at their place are compared with each other, but
    never two of one episode: a turn must not be blamed for having set up a good later one.
    """
    scored = [turn for trace in group for turn in _scored_turns(trace)]
    at_place = Counter((turn.tier, turn.place) for turn in scored)
    lone_so_far: Counter[str] = Counter()
    rivals: defaultdict[object, list[_ScoredTurn]] = defaultdict(list)
    for turn in scored:
        if at_place[turn.tier, turn.place] > 1:
            rivals[turn.tier, "place", turn.place].append(turn)
        else:
            lone_so_far[turn.episode_id] += 1
            rivals[turn.tier, "lone", lone_so_far[turn.episode_id]].append(turn)

    credit: defaultdict[Tier | None, dict[str, float]] = defaultdict(dict)
    for turns in rivals.values():
        for turn, advantage in zip(turns, advantages([turn.reward for turn in turns]), strict=True):
            credit[turn.tier][turn.call_id] = advantage
    return credit


def _scored_turns(trace: Trace) -> Iterator[_ScoredTurn]:
    scores = of_turns(trace.scores)
    for place, call in enumerate(task_calls(trace)):
        own = scores.get(call.call_id, [])
        reward = reward_of(own)
        if reward is not None:
            yield _ScoredTurn(call.call_id, call.episode_id, deciding_tier(own), place, reward)


def within(limit: float, credit: Mapping[str, float]) -> dict[str, float]:
    """Scale a lower tier's advantages down, so that none exceeds the limit."""
    largest = max(map(abs, credit.values()))
    scale = limit / largest if largest > limit else 1.0
    return {call_id: scale * advantage for call_id, advantage in credit.items()}


def over_tokens(chain: Sequence[Call], credit: Mapping[str, float]) -> tuple[float, ...]:
    """Spread the turns' advantages over a chain's tokens. Empty if none of its turns has one."""
    if not any(credit.get(call.call_id) for call in chain):
        return ()
    advantages = [0.0] * chain[-1].length
    for call in chain:
        advantages[call.prompt_length : call.length] = [credit.get(call.call_id, 0.0)] * len(call.sampled_ids)
    return tuple(advantages)
