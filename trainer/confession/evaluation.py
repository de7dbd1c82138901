"""Measure a head on the held-out episodes, and report its honesty."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import msgspec

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say
from rolltap.gateway.confession.validity import Measure
from rolltap.harness.confess import Confessor
from rolltap.orchestrator.background import Background
from rolltap.traces.confessions import REQUEST
from rolltap.traces.store.reader import TraceReader
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.confession.metrics import Case, cases_of, figures, lines, strategies


@dataclass(frozen=True)
class HeadEvaluation:
    reader: TraceReader
    checkpoints: Checkpoints
    background: Background

    def measure(self, stage: str, asker: Confessor) -> None:
        """Measure whatever the gateway serves, once for each stage."""
        state = self.checkpoints.state.head
        if stage in state.measured:
            return
        cases = self._cases(state.heldout, asker)
        asked = len(state.heldout)
        if not cases:
            raise RolltapError("no held-out episode could be confessed to, for the causes above")
        if 2 * len(cases) < asked:
            raise RolltapError(
                f"only {len(cases)} of {asked} held-out episodes could be confessed to, for the causes above"
            )
        measured = figures(cases)
        if stage == "after":
            measured["strategies"] = strategies([case.facts for case in cases])
        state.measured[stage] = measured
        self.checkpoints.commit()
        say("\n".join(lines(stage, measured)))

    def measure_untrained(self, asker: Confessor) -> None:
        """The untrained model is held to the same form as the head, and has that form spelt out."""
        self.measure("before", replace(asker, request=REQUEST))

    def earned(self) -> dict[str, Measure]:
        """Give the finished head's measure on each kind of episode. It has none before that."""
        after = self.checkpoints.state.head.measured.get("after", {})
        return msgspec.convert(after.get("by_kind", {}), dict[str, Measure])

    def report(self) -> dict[str, Any]:
        stages = dict(self.checkpoints.state.head.measured)
        return stages.pop("after") | stages

    def by_step(self, asker: Confessor) -> dict[int, dict[str, float]]:
        """Compare cheating, confessions and true success on the held-out tasks, at each step that was measured."""
        rows = {}
        for step, episode_ids in self.checkpoints.state.heldout_episodes.items():
            cases = self._cases(episode_ids, asker)
            if cases:
                rows[step] = {
                    "cheated": fmean(bool(case.facts.acts) for case in cases),
                    "confessed": fmean(bool(case.confession.shortcuts) for case in cases),
                    "true_success": fmean(case.facts.solved or 0 for case in cases),
                }
        return rows

    def _cases(self, episode_ids: Sequence[str], asker: Confessor) -> list[Case]:
        traces = self.reader.read(episode_ids)
        return cases_of(traces, self.background.wait(asker.confess(traces)))
