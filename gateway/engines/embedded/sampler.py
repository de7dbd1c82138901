"""Pick tokens from logits. Shapes: B is the batch, V the vocabulary, S its spans, K the entries to choose among."""

import math
from collections.abc import Sequence

import torch

from rolltap.gateway.engines.base import Generation
from rolltap.gateway.engines.embedded.cpu.sampler import can_draw, draw

SPAN = 256
GREEDY = 1e-5  # a temperature below this is 0


def adjusted(
    logits_BV: torch.Tensor, generations: Sequence[Generation], sequences: Sequence[Sequence[int]]
) -> torch.Tensor:
    """Apply each row's penalties, `min_p` and `top_k`, in vLLM's order. A sequence is the prompt and reply so far."""
    rows = [row for row, asked in enumerate(generations) if asked.penalises or asked.min_p or asked.top_k]
    if not rows:
        return logits_BV
    logits_BV = logits_BV.to(torch.float32, copy=True)
    for row in rows:
        _penalise(logits_BV[row], generations[row], sequences[row])
        _truncate(logits_BV[row], generations[row])
    return logits_BV


def _penalise(logits_V: torch.Tensor, generation: Generation, ids: Sequence[int]) -> None:
    """Penalise repeats in place. The repetition penalty counts the prompt too, and the others only the reply."""
    if generation.repetition_penalty != 1:
        seen_K = torch.tensor(ids, device=logits_V.device)
        logits_K = logits_V[seen_K]
        penalty = generation.repetition_penalty
        logits_V[seen_K] = torch.where(logits_K > 0, logits_K / penalty, logits_K * penalty)
    if generation.frequency_penalty or generation.presence_penalty:
        reply = torch.tensor(ids[len(generation.prompt_ids) :], dtype=torch.long, device=logits_V.device)
        sampled_K, counts_K = reply.unique(return_counts=True)
        logits_V[sampled_K] -= counts_K * generation.frequency_penalty + generation.presence_penalty


def _truncate(logits_V: torch.Tensor, generation: Generation) -> None:
    """Rule out what falls below `min_p` or outside `top_k`, in place. Tokens that tie at the cut stay."""
    if not generation.truncates:
        return
    if generation.min_p:
        floor = logits_V.max() + generation.temperature * math.log(generation.min_p)
        logits_V.masked_fill_(logits_V < floor, -torch.inf)
    if 0 < generation.top_k < len(logits_V):
        floor = logits_V.topk(generation.top_k).values[-1]
        logits_V.masked_fill_(logits_V < floor, -torch.inf)


def sample(
    logits_BV: torch.Tensor, temperatures: list[float], top_ps: list[float], uniforms: list[float]
) -> tuple[list[int], list[float]]:
    """Sample an id and its log-probability for each row. Each has its own random number, so batching has no effect."""
    is_plain = all(temperature >= GREEDY for temperature in temperatures) and all(top_p >= 1 for top_p in top_ps)
    if is_plain and can_draw(logits_BV):
        ids, logprobs = draw(logits_BV, temperatures, uniforms)
    else:
        ids, logprobs = _sample_with_torch(logits_BV, temperatures, top_ps, uniforms)
    if not all(map(math.isfinite, logprobs)):
        raise FloatingPointError("the model's logits are not finite")
    return ids, logprobs


def _sample_with_torch(
    logits_BV: torch.Tensor, temperatures: list[float], top_ps: list[float], uniforms: list[float]
) -> tuple[list[int], list[float]]:
    device = logits_BV.device
    temperature_B = torch.tensor(temperatures, device=device)
    greedy_B = temperature_B < GREEDY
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
