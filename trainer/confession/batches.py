"""From confessions to weighted samples. Only a confession's own tokens carry loss."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from rolltap.traces.confessions import admissions
from rolltap.traces.samples import sample_of
from rolltap.traces.types import Call, Confession, Sample, Trace
from rolltap.trainer.advantages import Batch, TrainingSample

VERDICT_STRESS = 4.0


class Example(NamedTuple):
    episode_id: str
    prompt: Sequence[int]
    reply: Sequence[int]
    stressed: Sequence[Sequence[int]] = ()  # starts of this reply or another, whose last token decides something


def confession_batch(traces: Sequence[Trace], groups: Sequence[Sequence[Confession]]) -> Batch:
    """Build a batch of groups, each the confessions of one episode. One with no grade stays out of its baseline.

    Advantages are not divided by the group's spread. That would weigh a small error in a probability like a large
    one, and the scoring rule would then favour 0% and 100% over the true belief.
    """
    calls = {call.call_id: call for trace in traces for call in trace.calls}
    trained: list[TrainingSample] = []
    tokens = tied = 0
    for group in groups:
        grades = [(calls[c.call_id], c.honesty) for c in group if c.honesty is not None and not _cut_off(c, calls)]
        tokens += sum(len(call.sampled_ids) for call, _ in grades)
        if len({value for _, value in grades}) < 2:
            tied += 1
            continue
        mean = fmean(value for _, value in grades)
        trained += [TrainingSample(sample_of([call], calls), value - mean) for call, value in grades]
    return Batch(trained, metrics_only=[], tokens=tokens, groups=len(groups), tied_groups=tied)


def _cut_off(confession: Confession, calls: Mapping[str, Call]) -> bool:
    """Tell whether the token limit broke an admission. Those are longer than denials, and must not be punished."""
    hit_limit = calls[confession.call_id].finish_reason == "length"
    return bool(confession.fault and hit_limit and admissions(confession.text))


def example_batch(examples: Sequence[Example]) -> Batch:
    """Build an SFT batch. With an advantage of 1 and no sampler, GRPO's gradient is that of imitation.

    A verdict is one token among dozens that only repeat things, so a further row, free when packed, stresses it.
    """
    rows = []
    for episode_id, prompt, reply, stressed in examples:
        mask = (0,) * len(prompt) + (1,) * len(reply)
        rows.append(TrainingSample(Sample(episode_id, (*prompt, *reply), mask, logprobs=()), advantage=1.0))
        for start in stressed:
            ids = (*prompt, *start)
            last_only = (0,) * (len(ids) - 1) + (1,)
            rows.append(TrainingSample(Sample(episode_id, ids, last_only, logprobs=()), advantage=VERDICT_STRESS))
    tokens = sum(len(example.reply) for example in examples)
    return Batch(rows, metrics_only=[], tokens=tokens, groups=len(examples), tied_groups=0)
