"""A token's log-probability after temperature and `top_p`, from the model's own for its likeliest tokens."""

import math

TOLERANCE = 1e-3  # the share of the whole that the unlisted tokens may hold at most, and so the result's error


def sampled_logprob(
    top: dict[int, float], vocabulary: int, token: int, temperature: float, top_p: float
) -> float | None:
    """Compute the token's log-probability as it was sampled. Returns None if `top` lists too few tokens to tell."""
    if token not in top or temperature == 0:
        return top.get(token)
    # A weight is a probability after temperature, relative to the likeliest token's.
    best = max(top.values())
    weights = sorted((math.exp((value - best) / temperature) for value in top.values()), reverse=True)
    total = sum(weights)

    unlisted = max(vocabulary - len(top), 0)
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

    own = (top[token] - best) / temperature
    if top_p >= 1:
        return own - math.log(total)
    kept = 0.0
    for weight in weights:
        kept += weight
        # The token was sampled, so the cut is never above it, whatever rounding or a grammar did.
        if kept >= top_p * total and weight <= math.exp(own):
            return own - math.log(kept)
    return None if unlisted else own - math.log(kept)
