"""Which memory action to take: a UCB bandit for each situation, taught by episodes' rewards (MemCon).

An arm's value is its mean reward, because MemCon's fixed step of 0.15 is too noisy for rewards of 0 or 1. What `dream`
and `shelve` change shows only to later groups, so groups cannot teach their worth.

A reward is reduced by a small cost for each recalled token. The bandit starts with `fill`, and explores only in
episodes that belong to a task or group.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from typing import get_args

from rolltap.memory.recall.scoring import Hit
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.types import STATEMENTS, Action, EpisodeMemory, View
from rolltap.traces.rewards import PASS_MARK

ACTIONS: tuple[Action, ...] = get_args(Action)  # the first is taken until rewards say otherwise
EXPLORATION = 1.4
DISCOUNT = 0.9  # for each later choice of the episode
LEAST_STEP = 0.02  # a value is its rewards' mean, and from the 50th on a moving one
TOKEN_COST = 0.001  # so that 100 recalled tokens must raise success by 6 points
TRUSTED = 3  # tries, before an action is taken where nothing is explored


def situation(hits: Sequence[Hit], view: View, leads_on: bool) -> str:
    """What the best record is, how well it matches, and whether it stands out or leads to another."""
    best = hits[0]
    kind = "statement" if best.record.kind in STATEMENTS else best.record.kind
    crowded = any(0 < best.score - hit.score < 0.1 for hit in hits)
    match = ("weak", "fair", "strong")[bisect((0.45, 0.65), best.score)]
    return f"{view}/{kind}/{match}/{'crowded' if crowded else 'clear'}/{'leads' if leads_on else 'ends'}"


def choose(namespace: Namespace, episode: EpisodeMemory, situation: str) -> Action:
    """A group's episodes get one action in one situation, so that their rewards differ by the policy alone."""
    pinned = "SELECT action FROM choices WHERE space = ? AND group_id = ? AND situation = ? LIMIT 1"
    action: Action | None = namespace.db.value(pinned, namespace.number, episode.group_id, situation)
    rows = namespace.db.run("SELECT * FROM arms WHERE space = ? AND situation = ?", namespace.number, situation)
    arms = {action: (value, tries) for _, _, action, value, tries in rows}
    total = sum(tries for _, tries in arms.values())

    def hope(action: Action) -> float:
        value, tries = arms.get(action, (0, 0))
        return value + EXPLORATION * math.sqrt(math.log(total + 1) / tries) if tries else math.inf

    def trust(action: Action) -> float:
        value, tries = arms.get(action, (0, 0))
        return value - 1 / math.sqrt(tries) if tries >= TRUSTED else -math.inf

    return action or max(ACTIONS, key=hope if episode.explores and episode.writes else trust)


def note_choice(namespace: Namespace, episode: EpisodeMemory, situation: str, action: Action) -> int:
    return namespace.db.insert(
        "choices", None, namespace.number, episode.episode_id, episode.group_id, situation, action, 0
    )


def note_tokens(namespace: Namespace, choice: int, tokens: int) -> None:
    namespace.db.run("UPDATE choices SET tokens = ? WHERE id = ?", tokens, choice)


def learn(namespace: Namespace, episode_id: str, reward: float, earlier: float | None) -> None:
    """`earlier` is the reward that this episode has already taught, and is taken back."""
    db, query = namespace.db, "SELECT situation, action, tokens FROM choices WHERE space = ? AND episode = ?"
    choices = db.run(f"{query} ORDER BY id DESC", namespace.number, episode_id)
    for later, (situation, action, tokens) in enumerate(choices):
        arm, weight = (namespace.number, situation, action), DISCOUNT**later
        rows = db.run("SELECT value, tries FROM arms WHERE space = ? AND situation = ? AND action = ?", *arm)
        value, tries = rows[0] if rows else (0.0, 0)
        change = weight * _worth(reward, len(choices))
        if earlier is None or not tries:
            change, tries = change - TOKEN_COST * tokens - value, tries + 1
        else:
            change -= weight * _worth(earlier, len(choices))
        db.run("REPLACE INTO arms VALUES (?, ?, ?, ?, ?)", *arm, value + max(1 / tries, LEAST_STEP) * change, tries)


def _worth(reward: float, steps: int) -> float:
    return 1 + 0.3 * max(0, 1 - steps / 30) if reward >= PASS_MARK else -0.5
