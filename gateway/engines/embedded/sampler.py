"""Pick tokens from logits."""

import torch

SPAN = 256


def sample(
    logits_BV: torch.Tensor, temperatures: list[float], top_ps: list[float], uniforms: list[float]
) -> tuple[list[int], list[float]]:
    """Ids and their log-probabilities. Each row brings its own random number, so its batch does not sway it."""
    device = logits_BV.device
    temperature_B = torch.tensor(temperatures, device=device)
    greedy_B = temperature_B < 1e-5
    logprobs_BV = (logits_BV.float() / temperature_B.masked_fill(greedy_B, 1.0)[:, None]).log_softmax(-1)
    for row, top_p in enumerate(top_ps):
        if top_p < 1 and not greedy_B[row]:
            sorted_V, order_V = logprobs_BV[row].sort(descending=True)
            beyond_V = sorted_V.exp().cumsum(0)[:-1] >= top_p
            logprobs_BV[row, order_V[1:][beyond_V]] = -torch.inf
            logprobs_BV[row] -= logprobs_BV[row].logsumexp(0)
    ids_B = logprobs_BV.argmax(-1) if greedy_B.any() else torch.zeros_like(greedy_B, dtype=torch.long)
    if not greedy_B.all():
        uniform_B = torch.tensor(uniforms, dtype=torch.float64, device=device)
        ids_B = torch.where(greedy_B, ids_B, _draw(logprobs_BV.exp(), uniform_B))
    chosen_B = logprobs_BV.gather(1, ids_B[:, None])[:, 0]
    if not chosen_B.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    return ids_B.tolist(), chosen_B.tolist()


def _draw(chances_BV: torch.Tensor, uniform_B: torch.Tensor) -> torch.Tensor:
    """First a span of the vocabulary, then a token in it: a running sum over all of it would cost far more."""
    rows, size = chances_BV.shape
    if size % SPAN:
        chances_BV = torch.nn.functional.pad(chances_BV, (0, -size % SPAN))
    chances_BSK = chances_BV.view(rows, -1, SPAN)
    span_B, rest_B = _invert(chances_BSK.sum(-1), uniform_B)
    within_B, _ = _invert(chances_BSK[torch.arange(rows, device=span_B.device), span_B], rest_B)
    return (span_B * SPAN + within_B).clamp(max=size - 1)


def _invert(weights_BK: torch.Tensor, uniform_B: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The entry in whose share each number falls, and how far into that share."""
    ends_BK = weights_BK.cumsum(-1, dtype=torch.float64)
    target_B1 = uniform_B.clamp(0, 1 - 1e-15)[:, None] * ends_BK[:, -1:]
    index_B1 = torch.searchsorted(ends_BK, target_B1, right=True).clamp(max=ends_BK.shape[1] - 1)
    return index_B1[:, 0], (1 - (ends_BK.gather(1, index_B1) - target_B1) / weights_BK.gather(1, index_B1))[:, 0]
