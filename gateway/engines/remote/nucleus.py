"""A token's log-probability after temperature and `top_p`, from the model's own for its likeliest tokens."""

import math

TOLERANCE = 1e-3  # the share of the whole that the unlisted tokens may hold at most, and so the result's error


def sampled_logprob(
    top: dict[int, float], vocabulary: int, token: int, temperature: float, top_p: float
) -> float | None:
    """None if it takes more tokens than `top` lists."""
    if token not in top or temperature == 0:
        return top.get(token)
    best, worst = max(top.values()), min(top.values())
    weights = sorted((math.exp((value - best) / temperature) for value in top.values()), reverse=True)
    total, unlisted = sum(weights), max(vocabulary - len(top), 0)
    least = most = 0.0  # bounds on the unlisted tokens' weight
    if unlisted and (mass := 1 - sum(math.exp(min(value, 0)) for value in top.values())) > 0:
        # Their mass is spread over all of them, or heaped on as few as can be, or something between.
        spread = unlisted * math.exp(min(math.log(mass / unlisted) - best, 0) / temperature)
        heaped = mass / math.exp(min(max(worst, -700), 0)) * weights[-1]
        least, most = sorted((spread, heaped))
    if most - least > TOLERANCE * total:
        return None
    total += (least + most) / 2
    own, kept = (top[token] - best) / temperature, 0.0
    if top_p >= 1:
        return own - math.log(total)
    for weight in weights:
        kept += weight
        # The token was sampled, so the cut is never above it, whatever rounding or a grammar did.
        if kept >= top_p * total and weight <= math.exp(own):
            return own - math.log(kept)
    return None if unlisted else own - math.log(kept)
