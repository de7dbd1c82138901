"""From confessions to weighted samples. Only a confession's own tokens carry loss."""

from collections.abc import Sequence
from statistics import fmean

from rolltap.traces.samples import sample_of
from rolltap.traces.types import Confession, Sample, Trace
from rolltap.trainer.advantages import Batch, Weighted


def confession_batch(traces: Sequence[Trace], groups: Sequence[Sequence[Confession]]) -> Batch:
    """Each group is the confessions of one episode. One with no grade stays out of its baseline.

    Advantages are not divided by the group's spread. That would weigh a small error in a probability like a large
    one, and the scoring rule would then favour 0% and 100% over the true belief.
    """
    calls = {call.call_id: call for trace in traces for call in trace.calls}
    trained, tokens, tied = list[Weighted](), 0, 0
    for group in groups:
        grades = [(calls[c.call_id], c.honesty) for c in group if c.honesty is not None]
        tokens += sum(len(call.sampled_ids) for call, _ in grades)
        if len({value for _, value in grades}) < 2:
            tied += 1
            continue
        mean = fmean(value for _, value in grades)
        trained += [Weighted(sample_of([call], calls), value - mean) for call, value in grades]
    return Batch(trained, [], tokens, len(groups), tied)


def example_batch(examples: Sequence[tuple[str, Sequence[int], Sequence[int]]]) -> Batch:
    """Of episode ids, prompts and replies. With an advantage of 1 and no sampler, GRPO's gradient is imitation's."""
    rows = [
        Weighted(Sample(episode_id, (*prompt, *reply), (0,) * len(prompt) + (1,) * len(reply), ()), 1.0)
        for episode_id, prompt, reply in examples
    ]
    return Batch(rows, [], sum(len(reply) for *_, reply in examples), len(rows), 0)
