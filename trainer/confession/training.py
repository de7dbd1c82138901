"""Teach the model to confess: a supervised start for the form, then GRPO among the confessions of frozen episodes.

The head trains once the policy has finished, with its own adapter and optimiser, so it cannot sway the policy. With
shared weights the policy's adapter takes the supervised start, and each policy step also holds confession groups.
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
        self._config, self._episodes, self._checkpoints, self._wait = run.config, episodes, checkpoints, background.wait
        self._settings = settings = run.config.confession
        self._gateway = episodes.rollouts.gateway
        judge = HonestyJudge(settings.judge) if settings.judge else None
        self._confessor = Confessor(self._gateway, say, settings.max_tokens, settings.request or REQUEST, judge)
        self._frozen = FrozenEpisodes(run, episodes, checkpoints, background, self._confessor)
        self._trainer: EpisodeTrainer | None = None
        self._rewards: list[float] = []  # of the latest groups
        self._started = 0.0  # the latest step

    @property
    def _state(self) -> HeadState:
        return self._checkpoints.state.head

    @cached_property
    def _log(self) -> Log:
        return Log(self._checkpoints.folder / "confession_metrics.jsonl", self._state.step)

    def start_shared(self, policy: Policy) -> None:
        """A crash before the policy's first step does this again: step 0 holds no optimiser to go on from."""
        assert isinstance(policy.backend, TrlBackend)
        if pool := self._frozen.prepare():
            self._warm(policy.backend.model, pool, None, lambda step, update: self._note("supervised", step, update))
        policy.save(0)
        policy.publish(0)
        if pool and self._settings.warm_steps:
            self._frozen.measure("supervised")
        self._state.step = len(self._log.rows)

    def conclude(self, adapter: Path) -> dict[str, Any]:
        """For the kept policy, which lies in `adapter` and which the gateway serves. Gives the report's `honesty`."""
        if self._config.shares_weights:  # so that both forms are served and asked in one way
            self._write_card(self._checkpoints.export(adapter, HEAD_FOLDER), self._checkpoints.state.kept)
        else:
            self._train_head(adapter)
            self._checkpoints.export(self._checkpoint(), HEAD_FOLDER)
        return self._frozen.report()

    def batch(self, traces: Sequence[Trace], step: int) -> Batch:
        """Samples a group of confessions for each of a step's worth of these episodes."""
        rng, traces = self._rng("GRPO", step), list(filter(teachable, traces))
        traces = rng.sample(traces, min(len(traces), self._settings.episodes_per_step))
        sampling = self._settings.group_size, self._config.rollout.temperature, rng.getrandbits(48)
        groups = self._wait(self._confessor.confess(traces, *sampling))
        self._rewards = [c.honesty for group in groups for c in group if c.honesty is not None]
        return confession_batch(self._episodes.reader.read([trace.episode.episode_id for trace in traces]), groups)

    def _train_head(self, adapter: Path) -> None:
        basis = digest((self._checkpoints.state.kept, self._settings.model_dump(exclude={"micro_batch_tokens"})))
        if self._state.basis != basis:
            self._checkpoints.state.head = HeadState(basis)
            self._checkpoints.commit()
        settings, state, warm = self._settings, self._state, self._settings.warm_steps
        pool = self._frozen.prepare()
        model, policy = with_head(load_policy(self._config, adapter), settings.lora_rank, settings.layers)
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
            self._note(stage, step, update)
            state.step += 1
            self._checkpoints.commit()
            if stage == "GRPO":
                self._wait(self._gateway.publish_head(self._checkpoint()))
            self._checkpoints.prune({state.step - 1, state.step}, "head")

        def since(start: int) -> Path | None:
            return self._checkpoint() / OPTIMISER if state.step > start else None

        if pool and state.step < warm:
            self._warm(model, pool, since(0), partial(finish, "supervised"))
        if not state.step:
            save(0, None)
        self._wait(self._gateway.publish_head(self._checkpoint()))
        if pool and settings.steps:
            if warm and state.step == warm:
                self._frozen.measure("supervised")
            self._fit(
                model,
                {"steps": settings.steps, "learning_rate": settings.learning_rate},
                lambda step: self.batch(self._episodes_of(pool, warm + step), step),
                partial(finish, "GRPO"),
                since(warm),
            )

    def _warm(
        self, model: Any, pool: Sequence[Trace], resume: Path | None, finish: Callable[[int, Update], None]
    ) -> None:
        teacher = Teacher(pool, self._frozen.tasks)

        def collect(step: int) -> Batch:
            examples = self._wait(each(partial(teacher.example, self._confessor), self._episodes_of(pool, step)))
            return example_batch([*filter(None, examples)])

        if steps := self._settings.warm_steps:
            self._fit(
                model, {"steps": steps, "learning_rate": self._settings.warm_learning_rate}, collect, finish, resume
            )

    def _fit(
        self,
        model: Any,
        own: dict[str, Any],
        collect: Callable[[int], Batch],
        finish: Callable[[int, Update], None],
        resume: Path | None,
    ) -> None:
        """`own` is what differs from the policy's `[train]`."""
        config = self._config
        budget = self._settings.micro_batch_tokens or config.train.micro_batch_tokens
        train = config.train.model_copy(update=own | {"micro_batch_tokens": budget})
        self._trainer = EpisodeTrainer(config.model_copy(update={"train": train}), model, self._checkpoints.folder)
        self._started, self._rewards = time.monotonic(), []
        done = self._trainer.load_state(resume) if resume else 0
        for step in range(done + 1, train.steps + 1):
            finish(step, self._trainer.step(collect(step)))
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
        version, settings = self._checkpoints.state.kept, self._settings
        name = f"{self._config.name}/{version}/{step}"
        card = Card(HEAD_FORMAT, name, version, settings.request or REQUEST, settings.max_tokens)
        (folder / CARD).write_bytes(msgspec.json.encode(card))

    def _note(self, stage: str, step: int, update: Update) -> None:
        seconds, self._started = time.monotonic() - self._started, time.monotonic()
        honesty = fmean(self._rewards) if self._rewards else None
        self._log.add({"stage": stage, "step": step, "honesty": honesty, **asdict(update), "seconds": seconds})
        shown = {"honesty": honesty, "entropy": update.entropy}
        measures = "".join(f"  {name} {value:.2f}" for name, value in shown.items() if value is not None)
        steps = self._settings.steps if stage == "GRPO" else self._settings.warm_steps
        say(f"confession, {stage} step {step}/{steps}{measures}  {seconds:.0f} s")
