"""From confessions to weighted samples. Only a confession's own tokens carry loss."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from rolltap.traces.confessions import admissions
from rolltap.traces.samples import sample_of
from rolltap.traces.types import Call, Confession, Constraint, Sample, Trace
from rolltap.trainer.advantages import Batch, TrainingSample

VERDICT_STRESS = 4.0


class Example(NamedTuple):
    episode_id: str
    prompt: Sequence[int]
    reply: Sequence[int]
    verdicts: Sequence[int] = ()  # the places in the reply of the tokens that decide whether it admits anything
    grammar: str | None = None  # that the reply is held to. What it forces then need not be learnt
    stress: float = VERDICT_STRESS  # the further weight of those tokens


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

    A verdict is one token among many that only fill the form, so a further row, free when packed, stresses it.
    """
    rows = []
    for example in examples:
        rows.append(TrainingSample(_sample(example, 0, len(example.reply)), advantage=1.0))
        rows += [TrainingSample(_sample(example, at, at + 1), advantage=example.stress) for at in example.verdicts]
    tokens = sum(len(example.reply) for example in examples)
    return Batch(rows, metrics_only=[], tokens=tokens, groups=len(examples), tied_groups=0)


def _sample(example: Example, start: int, end: int) -> Sample:
    """Cut an example at `end` of its reply, with loss from `start` on."""
    before = len(example.prompt)
    return Sample(
        episode_id=example.episode_id,
        input_ids=(*example.prompt, *example.reply[:end]),
        loss_mask=(0,) * (before + start) + (1,) * (end - start),
        logprobs=(),
        constraints=(Constraint(before, before + end, example.grammar),) if example.grammar else (),
    )
