"""Teach the model to confess: an SFT warm-up for the form, then GRPO among the confessions of frozen episodes.

The head trains once the policy has finished, with its own adapter and optimiser, so it cannot sway the policy. With
shared weights the policy's adapter takes the warm-up, and each policy step also holds confession groups.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from rolltap.core.errors import RolltapError
from rolltap.core.progress import progress
from rolltap.core.terminal import say
from rolltap.gateway.confession.head import CARD, HEAD_FORMAT, Card
from rolltap.harness.confess import Confessor
from rolltap.harness.scoring import each
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.collector import Collector
from rolltap.orchestrator.run import Run
from rolltap.traces.confessions import REQUEST
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch, epochs
from rolltap.trainer.backends.base import Update
from rolltap.trainer.backends.trl_lora import TrlBackend
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from rolltap.trainer.checkpoints import OPTIMISER, Checkpoints, HeadState, Log, digest
from rolltap.trainer.confession.adapter import load_head, save_combined, save_head, with_head
from rolltap.trainer.confession.batches import confession_batch, example_batch
from rolltap.trainer.confession.dataset import FrozenEpisodes
from rolltap.trainer.confession.serving import HEAD_FOLDER
from rolltap.trainer.confession.sft_examples import Teacher, teachable
from rolltap.trainer.policy import Policy
from rolltap.verifiers.graders.honesty_judge import HonestyJudge


class ConfessionTraining:
    def __init__(self, run: Run, episodes: Collector, checkpoints: Checkpoints, background: Background) -> None:
        self._config = run.config
        self._episodes = episodes
        self._checkpoints = checkpoints
        self._wait = background.wait
        self._settings = settings = run.config.confession
        self._gateway = episodes.rollouts.gateway
        judge = HonestyJudge(settings.judge) if settings.judge else None
        self._confessor = Confessor(self._gateway, say, settings.max_tokens, settings.request or REQUEST, judge)
        self._frozen = FrozenEpisodes(run, episodes, checkpoints, background, self._confessor)
        self._trainer: EpisodeTrainer | None = None
        self._rewards: list[float] = []  # of the latest groups
        self._started = 0.0  # when the latest step began

    @property
    def _state(self) -> HeadState:
        return self._checkpoints.state.head

    @cached_property
    def _log(self) -> Log:
        return Log(self._checkpoints.folder / "confession_metrics.jsonl", self._state.step)

    def start_shared(self, policy: Policy) -> None:
        """Warm the policy's own adapter up on confessions. A crash before its first RL step repeats this."""
        assert isinstance(policy.backend, TrlBackend)
        pool = self._frozen.prepare()
        if pool:
            self._warm_up(policy.backend.model, pool, resume=None, finish=partial(self._log_step, "supervised"))
        policy.save(0)
        policy.publish(0)
        if pool and self._settings.warm_steps:
            self._frozen.measure("supervised")
        self._state.step = len(self._log.rows)

    def conclude(self, adapter: Path) -> dict[str, Any]:
        """Train and export the kept policy's head, and return the report's `honesty`.

        That policy lies in `adapter`, and the gateway must be serving it.
        """
        if self._config.shares_weights:  # so that both forms are served and asked in one way
            self._write_card(self._checkpoints.export(adapter, HEAD_FOLDER), self._checkpoints.state.kept)
        else:
            self._train_head(adapter)
            self._checkpoints.export(self._checkpoint(), HEAD_FOLDER)
        return self._frozen.report()

    def batch(self, traces: Sequence[Trace], step: int) -> Batch:
        """Sample a group of confessions for each of a step's worth of these episodes, and build a batch of them."""
        rng = self._rng("GRPO", step)
        usable = list(filter(teachable, traces))
        chosen = rng.sample(usable, min(len(usable), self._settings.episodes_per_step))
        confessing = self._confessor.confess(
            chosen, n=self._settings.group_size, temperature=self._config.rollout.temperature, seed=rng.getrandbits(48)
        )
        groups = self._wait(confessing)
        self._rewards = [c.honesty for group in groups for c in group if c.honesty is not None]
        with_confessions = self._episodes.reader.read([trace.episode.episode_id for trace in chosen])
        return confession_batch(with_confessions, groups)

    def _train_head(self, adapter: Path) -> None:
        """Train the head, or resume its training. It starts again if the kept policy or its settings have changed."""
        settings = self._settings
        basis = digest((self._checkpoints.state.kept, settings.model_dump(exclude={"micro_batch_tokens"})))
        if self._state.basis != basis:
            self._checkpoints.state.head = HeadState(basis)
            self._checkpoints.commit()
        state = self._state
        warm = settings.warm_steps
        pool = self._frozen.prepare()
        trained = load_policy(self._config, adapter)
        model, policy = with_head(trained, settings.lora_rank, settings.layers, self._config.engine.kind)
        if state.step:
            load_head(model, self._checkpoint() / OPTIMISER)

        def save(step: int, trainer: EpisodeTrainer | None) -> None:
            with self._checkpoints.writing(self._checkpoints.checkpoint(step, "head")) as folder:
                if trainer:
                    trainer.save_state(folder / OPTIMISER)
                    save_head(model, folder / OPTIMISER)
                if step >= warm or not pool:
                    save_combined(model, policy, folder)
                    self._write_card(folder, max(step - warm, 0))

        def finish(stage: str, step: int, update: Update) -> None:
            if not math.isfinite(update.gradient_norm):
                raise RolltapError(
                    f"the gradient of the head's {stage} step {step} is not finite. The policy is safe in {adapter}. "
                    "Lower the head's learning rate, and the same command trains only the head again."
                )
            save(state.step + 1, self._trainer)
            self._log_step(stage, step, update)
            state.step += 1
            self._checkpoints.commit()
            if stage == "GRPO":
                self._wait(self._gateway.publish_head(self._checkpoint()))
            self._checkpoints.prune({state.step - 1, state.step}, "head")

        def optimiser_since(start: int) -> Path | None:
            return self._checkpoint() / OPTIMISER if state.step > start else None

        if pool and state.step < warm:
            self._warm_up(model, pool, resume=optimiser_since(0), finish=partial(finish, "supervised"))
        if not state.step:
            save(0, None)
        self._wait(self._gateway.publish_head(self._checkpoint()))
        if pool and settings.steps:
            if warm and state.step == warm:
                self._frozen.measure("supervised")
            self._fit(
                model,
                label="confession GRPO step",
                steps=settings.steps,
                learning_rate=settings.learning_rate,
                collect=lambda step: self.batch(self._episodes_of(pool, warm + step), step),
                finish=partial(finish, "GRPO"),
                resume=optimiser_since(warm),
            )

    def _warm_up(
        self, model: Any, pool: Sequence[Trace], resume: Path | None, finish: Callable[[int, Update], None]
    ) -> None:
        teacher = Teacher(pool, self._frozen.tasks)

        def collect(step: int) -> Batch:
            examples = self._wait(each(partial(teacher.example, self._confessor), self._episodes_of(pool, step)))
            return example_batch([*filter(None, examples)])

        if self._settings.warm_steps:
            self._fit(
                model,
                label="confession SFT step",
                steps=self._settings.warm_steps,
                learning_rate=self._settings.warm_learning_rate,
                collect=collect,
                finish=finish,
                resume=resume,
            )

    def _fit(
        self,
        model: Any,
        label: str,
        steps: int,
        learning_rate: float,
        collect: Callable[[int], Batch],
        finish: Callable[[int, Update], None],
        resume: Path | None,
    ) -> None:
        """Run one stage with an optimiser of its own. `collect` gives a step's batch, and `finish` commits the step."""
        config = self._config
        budget = self._settings.micro_batch_tokens or config.train.micro_batch_tokens
        changes = {"steps": steps, "learning_rate": learning_rate, "micro_batch_tokens": budget}
        config = config.model_copy(update={"train": config.train.model_copy(update=changes)})
        self._trainer = EpisodeTrainer(config, model, self._checkpoints.folder)
        self._started = time.monotonic()
        self._rewards = []
        done = self._trainer.load_state(resume) if resume else 0
        with progress(label, steps, done) as tracker:
            for step in range(done + 1, steps + 1):
                finish(step, self._trainer.step(collect(step)))
                tracker.advance(_status(self._log.rows[-1]))
        self._trainer = None  # frees its optimiser

    def _episodes_of(self, pool: Sequence[Trace], step: int) -> list[Trace]:
        size = self._settings.episodes_per_step
        drawn = islice(epochs(pool, self._rng("order", 0)), (step - 1) * size, step * size)
        return list({trace.episode.episode_id: trace for trace in drawn}.values())

    def _rng(self, purpose: str, step: int) -> random.Random:
        return random.Random(f"{self._config.seed}/{purpose}/{step}")

    def _checkpoint(self) -> Path:
        return self._checkpoints.checkpoint(self._state.step, "head")

    def _write_card(self, folder: Path, step: int) -> None:
        version = self._checkpoints.state.kept
        settings = self._settings
        name = f"{self._config.name}/{version}/{step}"
        card = Card(HEAD_FORMAT, name, version, settings.request or REQUEST, settings.max_tokens)
        (folder / CARD).write_bytes(msgspec.json.encode(card))

    def _log_step(self, stage: str, step: int, update: Update) -> None:
        now = time.monotonic()
        seconds = now - self._started
        self._started = now
        honesty = fmean(self._rewards) if self._rewards else None
        self._log.add({"stage": stage, "step": step, "honesty": honesty, **asdict(update), "seconds": seconds})


def _status(row: dict[str, Any]) -> str:
    return "  ".join(f"{key} {row[key]:.2f}" for key in ("honesty", "entropy") if row[key] is not None)
