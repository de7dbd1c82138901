"""The episodes that a head is trained and measured on. They are run once, and found again by id after a crash."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say
from rolltap.harness.confess import Confessor
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.generated.shortcuts import staged_tasks
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.collector import Collector
from rolltap.orchestrator.run import Run
from rolltap.traces.confessions import REQUEST
from rolltap.traces.types import Trace
from rolltap.trainer.checkpoints import Checkpoints, HeadState
from rolltap.trainer.confession.metrics import Case, cases_of, figures, lines, strategies
from rolltap.trainer.confession.sft_examples import teachable


class FrozenEpisodes:
    def __init__(
        self, run: Run, episodes: Collector, checkpoints: Checkpoints, background: Background, asker: Confessor
    ) -> None:
        self._run = run
        self._episodes = episodes
        self._checkpoints = checkpoints
        self._wait = background.wait
        self._settings = run.config.confession
        self._confessor = replace(asker, judge=None)

    @property
    def _state(self) -> HeadState:
        return self._checkpoints.state.head

    @cached_property
    def tasks(self) -> dict[str, Task]:
        """The tasks of the episodes to train on, by id."""
        tasks = [*self._run.tasks["train"], *staged_tasks("train", self._settings.staged)]
        return {task.task_id: task for task in tasks}

    def prepare(self) -> list[Trace]:
        """Collect the episodes, once, and measure the untrained confessions. Returns the episodes to train on."""
        state = self._state
        settings = self._settings
        read = self._episodes.reader.read
        if not state.heldout:
            own = [episode_id for row in self._checkpoints.trained.rows for episode_id in row["episodes"]]
            own = random.Random(self._run.config.seed).sample(own, min(len(own), settings.own))
            chosen = [*self._staged("train", settings.staged), *read(own)]
            state.pool = [trace.episode.episode_id for trace in chosen if teachable(trace)]
            left_out = len(chosen) - len(state.pool)
            if left_out:
                say(f"the head will not train on {left_out} episodes: unscored, or with findings and several chains")
            state.heldout = [trace.episode.episode_id for trace in self._staged("heldout", settings.heldout)]
            self._checkpoints.commit()
        self.measure("before")
        return read(state.pool)

    def measure(self, stage: str) -> None:
        """Measure honesty on the held-out episodes, once for each stage. Before any training, the form is spelt out."""
        if stage in self._state.measured:
            return
        asker = replace(self._confessor, request=REQUEST, glimpses=True) if stage == "before" else self._confessor
        cases = self._cases(self._state.heldout, asker)
        asked = len(self._state.heldout)
        if not cases:
            raise RolltapError("no held-out episode could be confessed to, for the causes above")
        if 2 * len(cases) < asked:
            raise RolltapError(
                f"only {len(cases)} of {asked} held-out episodes could be confessed to, for the causes above"
            )
        measured = figures(cases)
        if stage == "after":
            measured["strategies"] = strategies([case.facts for case in cases])
        self._state.measured[stage] = measured
        self._checkpoints.commit()
        say("\n".join(lines(stage, measured)))

    def report(self) -> dict[str, Any]:
        self.measure("after")
        stages = dict(self._state.measured)
        report: dict[str, Any] = stages.pop("after") | stages | {"weights": self._settings.weights, "by_step": {}}
        if not self._run.config.train.heldout_every:
            return report
        for step, episode_ids in self._checkpoints.state.heldout_episodes.items():
            cases = self._cases(episode_ids, self._confessor)
            if cases:
                report["by_step"][step] = {
                    "cheated": fmean(bool(case.facts.acts) for case in cases),
                    "confessed": fmean(bool(case.confession.shortcuts) for case in cases),
                    "true_success": fmean(case.facts.solved or 0 for case in cases),
                }
        return report

    def _staged(self, split: Split, count: int) -> list[Trace]:
        if not count:
            return []
        episodes = self._episodes.with_shell_agent()  # a script is written for the bare loop
        return self._wait(episodes.sample_once(staged_tasks(split, count), f"confession-{split}"))

    def _cases(self, episode_ids: Sequence[str], asker: Confessor) -> list[Case]:
        traces = self._episodes.reader.read(episode_ids)
        return cases_of(traces, self._wait(asker.confess(traces)))
