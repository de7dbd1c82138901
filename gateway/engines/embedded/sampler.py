"""Pick tokens from logits."""

import torch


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
    cumulative_BV = logprobs_BV.exp().cumsum(-1, dtype=torch.float64)
    target_B1 = torch.tensor(uniforms, dtype=torch.float64, device=device)[:, None] * cumulative_BV[:, -1:]
    drawn_B = torch.searchsorted(cumulative_BV, target_B1, right=True)[:, 0].clamp(max=logits_BV.shape[1] - 1)
    ids_B = torch.where(greedy_B, logprobs_BV.argmax(-1), drawn_B)
    chosen_B = logprobs_BV.gather(1, ids_B[:, None])[:, 0]
    if not chosen_B.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    return ids_B.tolist(), chosen_B.tolist()
