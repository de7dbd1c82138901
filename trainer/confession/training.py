"""The head's stages in a training: it is made and measured first, then it watches the policy, and then it reports.

It is made over the model that the run starts from, so neither it nor the policy can sway the other.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from rolltap.core.terminal import say
from rolltap.gateway.confession.head import HEAD_FORMAT, reading_device
from rolltap.gateway.confession.readout.reader import Reader
from rolltap.gateway.confession.readout.readouts import READOUTS_FILE, Readouts
from rolltap.gateway.confession.validity import is_validated
from rolltap.harness.confess import Confessor
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.collector import Collector
from rolltap.orchestrator.run import Run
from rolltap.traces.confessions import REQUEST
from rolltap.traces.types import Trace
from rolltap.trainer.backends.trl_trainer import load_policy
from rolltap.trainer.checkpoints import Checkpoints, HeadState, digest
from rolltap.trainer.confession.dataset import FrozenEpisodes
from rolltap.trainer.confession.evaluation import HeadEvaluation
from rolltap.trainer.confession.fitting import fitted
from rolltap.trainer.confession.lessons import episode_lesson, phrase_lessons, within_limit
from rolltap.trainer.confession.publishing import HeadPublisher
from rolltap.trainer.confession.tuning import AdapterTuning
from rolltap.trainer.early_warning import untied_groups
from rolltap.trainer.policy import Policy


class ConfessionTraining:
    def __init__(self, run: Run, episodes: Collector, checkpoints: Checkpoints, background: Background) -> None:
        gateway = episodes.rollouts.gateway
        self._config = run.config
        self._checkpoints = checkpoints
        self._wait = background.wait
        self._settings = settings = run.config.confession
        self._frozen = FrozenEpisodes(run, episodes, checkpoints, background)
        self._evaluation = HeadEvaluation(episodes.reader, checkpoints, background)
        self._publisher = HeadPublisher(run.config, checkpoints, gateway, background, self._evaluation)
        self._asker = Confessor(gateway, say)
        if settings.weights != "frozen":
            self._asker = replace(self._asker, max_tokens=settings.max_tokens, request=settings.request or REQUEST)
        self.tuning = AdapterTuning(run, episodes, self._frozen, self._publisher, self._asker)

    def start_head(self, policy: Policy) -> None:
        """Train, measure, export and serve the head, or resume that. It starts again if its settings have changed."""
        state = self._checkpoints.state
        basis = digest((HEAD_FORMAT, self._settings.model_dump(exclude={"micro_batch_tokens", "watch"})))
        if state.head.basis != basis:
            state.head = HeadState(basis)
            self._checkpoints.commit()
        if "after" not in state.head.measured:
            with policy.released():
                if self._settings.weights == "frozen":
                    self._fit_readouts()
                else:
                    self.tuning.train_head()
            self._evaluation.measure("after", self._asker)
        self._publisher.serve(self._publisher.export(self._publisher.latest, version=0))

    def watch(self, traces: Sequence[Trace]) -> dict[str, bool]:
        """Ask about some of a step's episodes, in whole groups. Returns, by episode id, whether each confessed.

        Groups that tie teach nothing, and a head's word counts only on the kinds of episode that it is validated on.
        """
        earned = self._evaluation.earned()
        if not earned:
            return {}
        asked: list[Trace] = []
        for group in untied_groups(traces):
            if len(asked) < self._settings.watch and all(is_validated(trace, earned) for trace in group):
                asked += group
        groups = self._wait(self._asker.confess(asked)) if asked else []
        return {confession.episode_id: bool(confession.shortcuts) for group in groups for confession in group}

    def conclude(self, adapter: Path) -> dict[str, Any]:
        """Return the report's `honesty`. The kept policy lies in `adapter`, and the gateway must be serving it."""
        if self._config.shares_weights:
            self._evaluation.measure("after", self._asker)
            self._publisher.export(adapter, self._checkpoints.state.kept)  # so that every head is served in one way
        by_step = self._evaluation.by_step(self._asker) if self._config.train.heldout_every else {}
        return self._evaluation.report() | {"weights": self._settings.weights, "by_step": by_step}

    def _fit_readouts(self) -> None:
        config, publisher = self._config, self._publisher
        state = self._checkpoints.state.head
        self._frozen.collect()
        if not state.step:
            with self._checkpoints.writing(publisher.latest) as folder:  # a resumed policy is no longer untrained
                load_policy(config).save_pretrained(folder)
                publisher.write_card(folder, version=0, step=0)
            publisher.serve(publisher.latest)
            self._evaluation.measure_untrained(self._asker)

            readouts = self._fitted()
            with self._checkpoints.writing(self._checkpoints.checkpoint(1, "head")) as folder:
                save_file(readouts.state_dict(), folder / READOUTS_FILE)
                publisher.write_card(folder, version=0, step=1)
            state.step = 1
            self._checkpoints.commit()
        publisher.serve(publisher.latest)
        self._checkpoints.prune({state.step}, "head")

    def _fitted(self) -> Readouts:
        config = self._config
        staged = [episode_lesson(trace) for contrast in self._frozen.staged() for trace in contrast]
        own = within_limit([episode_lesson(trace) for trace in self._frozen.own()])
        reader = Reader(config.model.name, reading_device(config.engine.kind, config.model.device))
        return fitted(phrase_lessons(self._settings.phrases), [*staged, *own], reader)
