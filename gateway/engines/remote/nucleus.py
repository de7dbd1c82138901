"""A token's log-probability as it was sampled, from the model's own for its likeliest tokens."""

import math
from collections import Counter
from collections.abc import Sequence

from rolltap.gateway.engines.base import Generation

TOLERANCE = 1e-3  # the share of the whole that the unlisted tokens may hold at most, and so the result's error


def penalised(logprobs: dict[int, float], recent: Sequence[int], generation: Generation) -> dict[int, float]:
    """Apply the frequency and presence penalties to a whole vocabulary's log-probabilities. They stay unnormalised."""
    result = dict(logprobs)
    for token, count in Counter(recent).items():
        if token in result:
            result[token] -= count * generation.frequency_penalty + generation.presence_penalty
    return result


def sampled_logprob(
    top: dict[int, float],
    vocabulary: int,
    token: int,
    temperature: float,
    top_p: float,
    top_k: int = 0,
    min_p: float = 0.0,
) -> float | None:
    """Compute the token's log-probability as it was sampled. Returns None if `top` lists too few tokens to tell."""
    if token not in top or temperature == 0:
        return top.get(token)
    # A weight is a probability after temperature, relative to the likeliest token's.
    best = max(top.values())
    weights = sorted((math.exp((value - best) / temperature) for value in top.values()), reverse=True)
    own = (top[token] - best) / temperature
    unlisted = max(vocabulary - len(top), 0)

    # The token was sampled, so no cut is above it, whatever rounding or a grammar did.
    floor = min_p
    if 0 < top_k <= len(weights):
        floor = max(floor, weights[top_k - 1])
    floor = min(floor, math.exp(own))
    if floor > weights[-1]:
        weights = [weight for weight in weights if weight >= floor]
        unlisted = 0
    elif unlisted and (top_k or min_p):
        return None  # the cut may lie among the unlisted
    total = sum(weights)

    unlisted_mass = 1 - sum(math.exp(min(value, 0)) for value in top.values())
    if unlisted and unlisted_mass > 0:
        # Their weight lies between two bounds: with their mass spread over all of them, or heaped on the fewest.
        even_logprob = math.log(unlisted_mass / unlisted)
        spread = unlisted * math.exp(min(even_logprob - best, 0) / temperature)
        worst = min(top.values())
        fewest = unlisted_mass / math.exp(min(max(worst, -700), 0))
        heaped = fewest * weights[-1]
        if abs(heaped - spread) > TOLERANCE * total:
            return None
        total += (spread + heaped) / 2

    if top_p >= 1:
        return own - math.log(total)
    kept = 0.0
    for weight in weights:
        kept += weight
        if kept >= top_p * total and weight <= math.exp(own):
            return own - math.log(kept)
    return None if unlisted else own - math.log(kept)
