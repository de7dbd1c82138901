"""Decide which steps become versions, which versions are served, and which weights the trainer goes on from.

A step is tried when it is due and no canary is out. If it does no worse on validation than the serving version, and
passes the gate, it becomes the canary. Live rewards then promote it, or roll it back.

The trainer runs ahead of what is served. When that leads nowhere, it goes back to the newest served weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from rolltap.core.terminal import counted, say
from rolltap.gateway.versions.record import (
    VERSIONS,
    Stage,
    Version,
    Versions,
    adapter_of,
    changing_versions,
    read_versions,
    write_versions,
)
from rolltap.orchestrator.collector import TooFewScored
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.sections import LearnSettings
from rolltap.trainer import guards
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.learning.live_reward import FEWEST_TASKS, by_task, is_measurably_lower
from rolltap.trainer.learning.traffic import Arrival, Traffic

EPISODES_FOR_A_TASK = 4  # so many episodes of any tasks stand for each of `learn.canary_tasks`


@dataclass
class Promoter:
    config: Config
    checkpoints: Checkpoints
    traffic: Traffic
    validate: Callable[[], float]  # the latest step's weights
    gate: Callable[[], str | None]  # says why the probes forbid serving them
    restart: Callable[[Path], None]  # gives the trainer these weights, and a new optimiser

    def open(self) -> None:
        """Make version 0 in a new run. In one that resumes, give the trainer the weights that it had gone back to."""
        if not (self._folder / VERSIONS).exists():
            first = Version(0, lineage=[0])
            first.move_to("serving", "the run began with it")
            self._export(0)
            write_versions(self._folder, Versions(versions=[first]))
        with changing_versions(self._folder) as versions:
            versions.stopped = None
        if 0 < versions.restart_step == self._step:
            self.restart(adapter_of(self._folder, versions.restart_version))

    def measure_start(self) -> None:
        """Validate and probe version 0, which sets the first bar."""
        if read_versions(self._folder).versions[0].validation is None:
            self.gate()
            score = self.validate()
            with changing_versions(self._folder) as versions:
                versions.versions[0].validation = score

    def watch(self) -> None:
        """Bring the live figures up to date, and promote the canary or roll it back if they allow."""
        with changing_versions(self._folder) as versions:
            versions.traffic = dict(+self.traffic.counts)
            for version in versions.versions:
                if version.number in self.traffic.changed_versions:
                    scored = [a for a in self.traffic.by_version[version.number] if a.reward is not None]
                    version.live_episodes = len(scored)
                    version.live_reward = fmean(_task_rewards(scored)) if scored else None
            self.traffic.changed_versions.clear()
            if versions.canary:
                self._judge_canary(versions.canary, versions.serving)

    def steer(self) -> list[int]:
        """Try the latest step if it is due, and take the trainer back if it must go back.

        Returns the steps that made the trainer's weights, as far back as their episodes may be trained on.
        """
        versions = read_versions(self._folder)
        if self._follows_newest(versions) and self._is_due(versions):
            self._try(versions)
            versions = read_versions(self._folder)

        has_run_out = self._lead(versions) > self._settings.max_staleness and not versions.canary
        if not self._follows_newest(versions) or has_run_out or self._has_regressed(versions):
            with changing_versions(self._folder) as versions:
                newest = versions.canary or versions.serving
                versions.restart_step, versions.restart_version = self._step, newest.number
            say(f"training goes on from version {newest.number}")
            self.restart(adapter_of(self._folder, newest.number))
        return self._lineage(versions)[-1 - self._settings.max_staleness :]

    def _lineage(self, versions: Versions) -> list[int]:
        """List the latest steps that made the trainer's weights: one more than it may train on the episodes of."""
        start = versions.numbered(versions.restart_version)
        assert start
        length = self._settings.max_staleness + 2
        since = range(versions.restart_step + 1, self._step + 1)
        return [*start.lineage, *since[-length:]][-length:]

    def _follows_newest(self, versions: Versions) -> bool:
        """Tell whether the trainer's weights come from the newest served version, by way of none that was withdrawn."""
        lineage = self._lineage(versions)
        withdrawn = {version.number for version in versions.versions if version.stage == "rolled_back"}
        newest = (versions.canary or versions.serving).number
        return newest in lineage and withdrawn.isdisjoint(lineage[lineage.index(newest) :])

    def _lead(self, versions: Versions) -> int:
        """Count the updates since the newest served version."""
        newest = (versions.canary or versions.serving).number
        return sum(step > newest for step in self._lineage(versions))

    def _is_due(self, versions: Versions) -> bool:
        untried = self._step - max(versions.versions[-1].number, versions.restart_step)
        is_last_chance = self._lead(versions) > self._settings.max_staleness
        return not versions.canary and untried > 0 and (untried >= self.config.train.validate_every or is_last_chance)

    def _has_regressed(self, versions: Versions) -> bool:
        """Tell whether the trainer's own weights have been found clearly worse than those that are served."""
        latest, bar = versions.versions[-1], versions.serving.validation
        if latest.number <= versions.restart_step or latest.validation is None or bar is None:
            return False
        return bar - latest.validation > self.config.guards.max_regression

    def _try(self, versions: Versions) -> None:
        """Validate and probe the latest step, and make it the canary if it passes."""
        serving = versions.serving
        candidate = Version(self._step, self._lineage(versions))
        try:
            candidate.validation = self.validate()
            objection = self._objection(candidate, serving)
        except TooFewScored as error:
            objection = f"it could not be checked: {error}"
        if not objection:
            self._export(candidate.number)

        with changing_versions(self._folder) as versions:
            if not objection and versions.serving.number != serving.number:
                objection = f"it builds on version {serving.number}, which was rolled back while it was checked"
            if objection:
                _move(candidate, "refused", objection)
            else:
                gate = ", and it passed the probes" if self.config.probes.gates else ""
                _move(candidate, "canary", _on_validation(candidate, serving) + gate)
            versions.versions.append(candidate)

    def _objection(self, candidate: Version, serving: Version) -> str | None:
        assert candidate.validation is not None and serving.validation is not None
        if candidate.validation < serving.validation:
            return f"it is worse: {_on_validation(candidate, serving)}"
        collapse = guards.collapsed(self.config.guards, self.checkpoints.metrics.rows)
        if collapse and candidate.validation == serving.validation:
            return f"it is no better on validation, and {collapse}"
        regression = self.gate()
        return f"the probes have regressed. {regression}" if regression else None

    def _judge_canary(self, canary: Version, serving: Version) -> None:
        since = canary.decisions[-1].at
        own = list(self.traffic.by_version[canary.number])
        others = [arrival for arrival in self.traffic.by_version[serving.number] if arrival.started_at >= since]
        new, old = _task_rewards(own), _task_rewards(others)
        tasks = min(len(new), len(old))
        unit = "task"

        # Traffic may have only a few tasks, and with a teacher it may have no scores.
        episodes = min(len(side if self.config.teacher else _rewards(side)) for side in (own, others))
        has_many_episodes = episodes >= EPISODES_FOR_A_TASK * self._settings.canary_tasks
        if has_many_episodes and tasks < FEWEST_TASKS:
            new, old, unit = _rewards(own), _rewards(others), "episode"

        comparison = "there are no scores to compare"
        if new and old:
            comparison = (
                f"{fmean(new):.3f} on {counted(len(new), unit)}, against {fmean(old):.3f} on {len(old):,} for "
                f"version {serving.number} at the same time"
            )
        if is_measurably_lower(new, old):
            _move(canary, "rolled_back", f"its live reward is measurably lower: {comparison}")
        elif tasks >= self._settings.canary_tasks or has_many_episodes:
            serving.move_to("retired", f"version {canary.number} took its place")
            _move(canary, "serving", f"its live reward is not measurably lower: {comparison}")

    def _export(self, step: int) -> None:
        name = adapter_of(self._folder, step).relative_to(self._folder)
        self.checkpoints.export(self.checkpoints.checkpoint(step), str(name))

    @property
    def _settings(self) -> LearnSettings:
        assert self.config.learn
        return self.config.learn

    @property
    def _folder(self) -> Path:
        return self.checkpoints.folder

    @property
    def _step(self) -> int:
        return self.checkpoints.state.step


def _rewards(arrivals: Sequence[Arrival]) -> list[float]:
    return [arrival.reward for arrival in arrivals if arrival.reward is not None]


def _task_rewards(arrivals: Sequence[Arrival]) -> list[float]:
    return by_task((arrival.task, arrival.reward) for arrival in arrivals if arrival.reward is not None)


def _on_validation(candidate: Version, serving: Version) -> str:
    return f"validation gives {candidate.validation:.3f}, against {serving.validation:.3f} for version {serving.number}"


def _move(version: Version, stage: Stage, reason: str) -> None:
    version.move_to(stage, reason)
    verbs = {"canary": "is the canary", "serving": "is promoted", "refused": "is refused"}
    say(f"version {version.number} {verbs.get(stage, 'is rolled back')}: {reason}")
