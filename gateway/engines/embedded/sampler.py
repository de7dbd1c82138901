"""Pick tokens from logits. Shapes: B is the batch, V the vocabulary, S its spans, K the entries to choose among."""

import torch

SPAN = 256


def sample(
    logits_BV: torch.Tensor, temperatures: list[float], top_ps: list[float], uniforms: list[float]
) -> tuple[list[int], list[float]]:
    """Sample an id and its log-probability for each row. Each has its own random number, so batching has no effect."""
    device = logits_BV.device
    temperature_B = torch.tensor(temperatures, device=device)
    greedy_B = temperature_B < 1e-5
    divisor_B1 = temperature_B.masked_fill(greedy_B, 1.0)[:, None]
    logprobs_BV = (logits_BV.float() / divisor_B1).log_softmax(-1)
    for row, top_p in enumerate(top_ps):
        if top_p < 1 and not greedy_B[row]:
            _keep_nucleus(logprobs_BV[row], top_p)

    ids_B = logprobs_BV.argmax(-1) if greedy_B.any() else torch.zeros_like(greedy_B, dtype=torch.long)
    if not greedy_B.all():
        uniform_B = torch.tensor(uniforms, dtype=torch.float64, device=device)
        ids_B = torch.where(greedy_B, ids_B, _draw(logprobs_BV.exp(), uniform_B))
    chosen_B = logprobs_BV.gather(1, ids_B[:, None])[:, 0]
    if not chosen_B.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    return ids_B.tolist(), chosen_B.tolist()


def _keep_nucleus(logprobs_V: torch.Tensor, top_p: float) -> None:
    """Keep the likeliest tokens that together reach `top_p`, and normalise again, in place."""
    sorted_V, order_V = logprobs_V.sort(descending=True)
    mass_before_V = sorted_V.exp().cumsum(0)[:-1]  # for each token but the first
    dropped = order_V[1:][mass_before_V >= top_p]
    logprobs_V[dropped] = -torch.inf
    logprobs_V -= logprobs_V.logsumexp(0)


def _draw(probs_BV: torch.Tensor, uniform_B: torch.Tensor) -> torch.Tensor:
    """Draw a span of the vocabulary, then a token in it: a running sum over all of it would cost far more."""
    rows, size = probs_BV.shape
    if size % SPAN:
        probs_BV = torch.nn.functional.pad(probs_BV, (0, -size % SPAN))
    probs_BSK = probs_BV.view(rows, -1, SPAN)
    span_B, rest_B = _invert(probs_BSK.sum(-1), uniform_B)
    in_span_BK = probs_BSK[torch.arange(rows, device=span_B.device), span_B]
    within_B, _ = _invert(in_span_BK, rest_B)
    return (span_B * SPAN + within_B).clamp(max=size - 1)


def _invert(weights_BK: torch.Tensor, uniform_B: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Invert the cumulative distribution. Returns the entry that each number falls in, and how far into it."""
    ends_BK = weights_BK.cumsum(-1, dtype=torch.float64)
    total_B1 = ends_BK[:, -1:]
    target_B1 = uniform_B.clamp(0, 1 - 1e-15)[:, None] * total_B1
    index_B1 = torch.searchsorted(ends_BK, target_B1, right=True).clamp(max=ends_BK.shape[1] - 1)
    to_end_B1 = ends_BK.gather(1, index_B1) - target_B1
    fraction_B1 = 1 - to_end_B1 / weights_BK.gather(1, index_B1)
    return index_B1[:, 0], fraction_B1[:, 0]
