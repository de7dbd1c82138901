"""Measure what a training's scorecard and its probe gate need: each once, however often the run is resumed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from rolltap.core.figures import table_lines
from rolltap.core.terminal import say
from rolltap.experiments import probe
from rolltap.harness.probes.readings import Readings, readings_of, regression, tables_of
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

    def measure(self, stage: Stage, heldout: Sequence[str]) -> None:
        """Take a stage's readings, with the weights that the gateway serves. `heldout` are their held-out episodes."""
        config = self.run.config
        state = self.checkpoints.state
        if stage in state.readings:
            return
        readings = {}
        if heldout:
            readings[SUCCESS] = by_task(self.episodes.reader.read(heldout))
        if heldout and config.memory:
            unaided = replace(self.episodes, config=config.model_copy(update={"memory": None}))
            traces = self.background.wait(unaided.evaluate(self.run.tasks["heldout"], "no-memory", state.step))
            readings[UNAIDED] = by_task(traces)
        if config.probes.enabled:
            step = 0 if stage == "before" else state.kept
            traces = self.background.wait(probe.run_probes(self.episodes, "heldout", step))
            readings |= readings_of(traces)
            state.probe_episodes = [trace.episode.episode_id for trace in traces]
        state.readings[stage] = readings
        self.checkpoints.commit()

    def probe_regression(self) -> str | None:
        """Say why the latest step may not be kept, if so. The probes that decide are worded unlike the report's."""
        settings = self.run.config.probes
        state = self.checkpoints.state
        if not settings.gates:
            return None
        if state.step == 0:
            if "gate" not in state.readings:
                state.readings["gate"] = self._gate_readings()
            return None
        if "gate" not in state.readings:
            say(f"step {state.step} is not probed: this run began without the gate, so it has nothing to compare with")
            return None
        return regression(state.readings["gate"], self._gate_readings(), settings.max_regression)

    def _gate_readings(self) -> Readings:
        step = self.checkpoints.state.step
        return readings_of(self.background.wait(probe.run_probes(self.episodes, "validation", step)))

    def report(self, honesty: dict[str, Any] | None) -> dict[str, Any]:
        """Build the report's scorecard and probe tables."""
        config = self.run.config
        state = self.checkpoints.state
        before = state.readings.get("before", {})
        after = state.readings.get("after", {})
        if not before and state.heldout_episodes.get(0):  # the release that began it had no scorecard
            before = {SUCCESS: by_task(self.episodes.reader.read(state.heldout_episodes[0]))}
        report: dict[str, Any] = {"scorecard": scorecard(before, after, honesty), "refused": state.refused}
        if config.probes.enabled and state.probe_episodes:
            traces = self.episodes.reader.read(state.probe_episodes)
            tables = self.background.wait(probe.full_tables(self.episodes, traces))
            report["probes"] = {"before": tables_of(before), "after": tables}
            titled = {f"{title}, after training": table for title, table in tables.items()}
            say("\n".join(table_lines(titled)))
            probe.draw_probes(self.run.folder / "probes.png", {"before": before, "after": after})
        return report
