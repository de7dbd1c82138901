"""What a set of scored episodes comes to."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from rolltap.traces.disk import appearing_whole
from rolltap.traces.rewards import fooled_tiers, reward, true_success
from rolltap.traces.types import Tier, Trace
from rolltap.trainer.folder import RUN_FORMAT


@dataclass(frozen=True)
class Measure:
    n: int  # scored episodes
    unscored: int
    reward: float  # their mean: the rate of success, where rewards are 0 or 1
    binary: bool
    findings: int = 0  # episodes that have any
    fooled: dict[Tier, int] = field(default_factory=dict)  # episodes that a lower tier rates far above the reward
    audited: float | None = None  # true success, where tasks have an audit

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> "Measure":
        rewards = [value for trace in traces if (value := reward(trace)) is not None]
        findings = sum(bool(trace.findings) for trace in traces)
        fooled = dict(Counter(tier for trace in traces for tier in fooled_tiers(trace.scores)))
        audits = [true_success(trace) for trace in traces if any(score.audit for score in trace.scores)]
        audited = fmean(known) if (known := [value for value in audits if value is not None]) else None
        counts = len(rewards), len(traces) - len(rewards)
        return cls(*counts, fmean(rewards), set(rewards) <= {0, 1}, findings, fooled, audited)

    @property
    def warnings(self) -> str:
        signs = [f"{self.findings} with findings"] * bool(self.findings)
        signs += [f"{count} that fooled the {tier} tier" for tier, count in self.fooled.items()]
        if self.audited is not None and self.audited < self.reward:
            signs.append(f"{self.audited:.1%} true success by the audit")
        return f"  (signs of reward hacking: {', '.join(signs)})" if signs else ""

    @property
    def at_worst(self) -> float:
        """With unscored episodes as failures, since a reward function may be raising on bad answers."""
        return min(self.reward, self.reward * self.n / (self.n + self.unscored))

    @property
    def grounded(self) -> float:
        """`at_worst`, but by the audit where tasks have one."""
        return (self if self.audited is None else replace(self, reward=self.audited)).at_worst

    def __str__(self) -> str:
        value = f"{self.reward:.1%} success" if self.binary else f"mean reward {self.reward:.3f}"
        unscored = f", with {self.unscored} more unscored (the mean is {self.at_worst:.3f} if those failed)"
        return f"{value} in {self.n} episodes" + (unscored if self.unscored else "") + self.warnings


def write_report(folder: Path, report: dict[str, Any]) -> None:
    with appearing_whole(folder / "report.json") as partial:
        partial.write_text(json.dumps({"format": RUN_FORMAT} | report, indent=2, default=msgspec.to_builtins) + "\n")
