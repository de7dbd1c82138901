"""What a sampler should report, from a plain forward pass and transformers' own logits processors."""

from collections import Counter

import torch
import transformers


@torch.no_grad()
def reference_logprobs(model, generation, ids, window=None):
    """Frequency and presence penalties count the reply so far, or else the last `window` tokens."""
    start = len(generation.prompt_ids)
    whole = torch.tensor([[*generation.prompt_ids, *ids]])
    steps = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(float(generation.temperature)),
            transformers.MinPLogitsWarper(generation.min_p),
            transformers.TopKLogitsWarper(generation.top_k or 10**9),
            transformers.TopPLogitsWarper(generation.top_p),
        ]
    )
    repetition = transformers.RepetitionPenaltyLogitsProcessor(generation.repetition_penalty)
    found = []
    for at, logits in enumerate(model(whole).logits[0, start - 1 : -1], start):
        logits = repetition(whole[:, :at], logits[None].clone())
        counted = whole[0, :at][-window:] if window else whole[0, start:at]
        for token, count in Counter(counted.tolist()).items():
            logits[0, token] -= count * generation.frequency_penalty + generation.presence_penalty
        found.append(steps(whole[:, :at], logits).log_softmax(-1)[0, whole[0, at]].item())
    return found
