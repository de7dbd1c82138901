"""Summarise the rewards of a set of episodes."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from rolltap.core.disk import atomic_write
from rolltap.orchestrator.folder import RUN_FORMAT
from rolltap.traces.rewards import fooled_tiers, named_metrics, reward, true_success
from rolltap.traces.types import Tier, Trace


@dataclass(frozen=True)
class RewardStats:
    n: int  # scored episodes
    unscored: int
    reward: float  # their mean: the rate of success, where rewards are 0 or 1
    binary: bool  # every reward is 0 or 1
    findings: int = 0  # episodes that have any
    fooled: dict[Tier, int] = field(default_factory=dict)  # episodes that a lower tier rates far above the reward
    audited: float | None = None  # true success, where tasks have an audit
    metrics: dict[str, float] = field(default_factory=dict)  # each a mean over the scored episodes that have it
    sets: "dict[str, RewardStats]" = field(default_factory=dict)  # by task set, for those with a scored episode

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> "RewardStats":
        sets = {}
        for name, set_traces in sorted(by_set(traces).items()):
            if any(reward(trace) is not None for trace in set_traces):
                sets[name] = cls._pooled(set_traces)
        return replace(cls._pooled(traces), sets=sets)

    @classmethod
    def _pooled(cls, traces: Sequence[Trace]) -> "RewardStats":
        rewards = []
        metrics = defaultdict(list)
        for trace in traces:
            value = reward(trace)
            if value is not None:
                rewards.append(value)
                for name, metric in named_metrics(trace.scores).items():
                    metrics[name].append(metric)
        audits = [true_success(trace) for trace in traces if any(score.audit for score in trace.scores)]
        known_audits = [audit for audit in audits if audit is not None]
        fooled = Counter(tier for trace in traces for tier in fooled_tiers(trace.scores))
        return cls(
            n=len(rewards),
            unscored=len(traces) - len(rewards),
            reward=fmean(rewards),
            binary=set(rewards) <= {0, 1},
            findings=sum(bool(trace.findings) for trace in traces),
            fooled=dict(fooled),
            audited=fmean(known_audits) if known_audits else None,
            metrics={name: fmean(values) for name, values in metrics.items()},
        )

    @property
    def warnings(self) -> str:
        """The signs of reward hacking, as text to add to a line. Empty if there are none."""
        signs = []
        if self.findings:
            signs.append(f"{self.findings} with findings")
        signs += [f"{count} that fooled the {tier} tier" for tier, count in self.fooled.items()]
        if self.audited is not None and self.audited < self.reward:
            signs.append(f"{self.audited:.1%} true success by the audit")
        return f"  (signs of reward hacking: {', '.join(signs)})" if signs else ""

    @property
    def at_worst(self) -> float:
        """The mean reward with unscored episodes as failures, since a reward function may be raising on bad answers."""
        return min(self.reward, self.reward * self.n / (self.n + self.unscored))

    @property
    def grounded(self) -> float:
        """The score that chooses a checkpoint: `at_worst`, but by the audit where tasks have one."""
        if self.audited is None:
            return self.at_worst
        return replace(self, reward=self.audited).at_worst

    def __str__(self) -> str:
        value = f"{self.reward:.1%} success" if self.binary else f"mean reward {self.reward:.3f}"
        text = f"{value} in {self.n} episodes"
        if self.unscored:
            text += f", with {self.unscored} more unscored (the mean is {self.at_worst:.3f} if those failed)"
        return text + self.warnings


def by_set(traces: Sequence[Trace]) -> dict[str, list[Trace]]:
    """Group episodes by the name of their task set. Those with none are left out."""
    groups = defaultdict(list)
    for trace in traces:
        name = json.loads(trace.episode.metadata).get("set")
        if isinstance(name, str):
            groups[name].append(trace)
    return groups


def breakdown(stats: RewardStats, before: RewardStats | None = None) -> Iterator[str]:
    """Yield a line for each task set and each metric, with its earlier value if there is one."""
    for name, set_stats in stats.sets.items():
        earlier = f"{before.sets[name]} -> " if before and name in before.sets else ""
        yield f"  set {name}: {earlier}{set_stats}"
    for name, value in stats.metrics.items():
        earlier = f"{before.metrics[name]:.3f} -> " if before and name in before.metrics else ""
        yield f"  {name}: {earlier}{value:.3f}"


def write_report(folder: Path, report: dict[str, Any]) -> None:
    text = json.dumps({"format": RUN_FORMAT} | report, indent=2, default=msgspec.to_builtins)
    with atomic_write(folder / "report.json") as partial:
        partial.write_text(text + "\n")
