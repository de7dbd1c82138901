"""Take what a training's scorecard and its gate need, each once, however often the run is started."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from rolltap.core.figures import table_lines
from rolltap.core.terminal import say
from rolltap.experiments import probe
from rolltap.harness.probes.readings import readings_of, regression, tables_of
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.collector import Collector
from rolltap.orchestrator.outcomes import by_task
from rolltap.orchestrator.run import Run
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.scorecard import SUCCESS, UNAIDED, scorecard

Stage = Literal["before", "after"]


@dataclass(frozen=True)
class Scorekeeper:
    run: Run
    episodes: Collector
    checkpoints: Checkpoints
    background: Background

    def take(self, stage: Stage, heldout: Sequence[str]) -> None:
        """With the weights that the gateway serves. `heldout` are their episodes of the held-out tasks."""
        config, state, wait = self.run.config, self.checkpoints.state, self.background.wait
        if stage in state.readings:
            return
        found = {SUCCESS: by_task(self.episodes.reader.read(heldout))} if heldout else {}
        if heldout and config.memory:
            unaided = replace(self.episodes, config=config.model_copy(update={"memory": None}))
            found[UNAIDED] = by_task(wait(unaided.evaluate(self.run.tasks["heldout"], "no-memory", state.step)))
        if config.probes.enabled:
            traces = wait(probe.play(self.episodes, "heldout", 0 if stage == "before" else state.kept))
            found |= readings_of(traces)
            state.probe_episodes = [trace.episode.episode_id for trace in traces]
        state.readings[stage] = found
        self.checkpoints.commit()

    def refusal(self) -> str | None:
        """Why the latest step may not be kept. The probes that decide are framed in other words than the report's."""
        settings, state = self.run.config.probes, self.checkpoints.state
        if not settings.gate:
            return None
        now = readings_of(self.background.wait(probe.play(self.episodes, "validation", state.step)))
        if not state.step:
            state.readings["gate"] = now
            return None
        return regression(state.readings.get("gate", {}), now, settings.max_regression)

    def report(self, honesty: dict[str, Any] | None) -> dict[str, Any]:
        config, state = self.run.config, self.checkpoints.state
        before, after = (state.readings.get(stage, {}) for stage in ("before", "after"))
        if not before and (first := state.heldout_episodes.get(0)):  # the release that began it had no scorecard
            before = {SUCCESS: by_task(self.episodes.reader.read(first))}
        report: dict[str, Any] = {"scorecard": scorecard(before, after, honesty), "refused": state.refused}
        if config.probes.enabled and state.probe_episodes:
            traces = self.episodes.reader.read(state.probe_episodes)
            tables = self.background.wait(probe.full_tables(self.episodes, traces, config.confession.enabled))
            report["probes"] = {"before": tables_of(before), "after": tables}
            say("\n".join(table_lines({f"{title}, after training": table for title, table in tables.items()})))
            probe.draw_probes(self.run.folder / "probes.png", {"before": before, "after": after})
        return report
