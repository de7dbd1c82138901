import re

from rolltap import Attempt

TEAMS = {"billing", "shipping", "accounts"}


def reward(attempt: Attempt) -> float:
    """1 for naming the right team and no other."""
    named = TEAMS & set(re.findall(r"[a-z]+", attempt.answer.lower()))
    return float(named == {attempt.data["team"]})
