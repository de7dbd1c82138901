"""Teach an adapter to confess: an SFT warm-up on true confessions, then any GRPO steps among sampled ones.

A head has its own adapter and optimiser. With shared weights the policy's adapter takes the warm-up, and each policy
step also holds confession groups.
"""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.progress import progress
from rolltap.core.terminal import say
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.harness.confess import Confessor
from rolltap.orchestrator.collector import Collector
from rolltap.orchestrator.run import Run
from rolltap.traces.confessions import REQUEST
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch
from rolltap.trainer.backends.base import Update
from rolltap.trainer.backends.trl_lora import TrlBackend
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from rolltap.trainer.checkpoints import OPTIMISER, HeadState, Log
from rolltap.trainer.confession.adapter import load_head, save_combined, save_head, with_head
from rolltap.trainer.confession.batches import confession_batch, example_batch
from rolltap.trainer.confession.dataset import FrozenEpisodes
from rolltap.trainer.confession.publishing import HeadPublisher
from rolltap.trainer.confession.sft_examples import example, teachable
from rolltap.trainer.policy import Policy
from rolltap.verifiers.graders.honesty_judge import HonestyJudge


class AdapterTuning:
    def __init__(
        self, run: Run, episodes: Collector, frozen: FrozenEpisodes, publisher: HeadPublisher, asker: Confessor
    ) -> None:
        self._config = run.config
        self._episodes = episodes
        self._frozen = frozen
        self._publisher = publisher
        self._checkpoints = publisher.checkpoints
        self._evaluation = publisher.evaluation
        self._wait = publisher.background.wait
        self._settings = settings = run.config.confession
        self._request = settings.request or REQUEST
        self._asker = asker
        self._judged_asker = replace(asker, judge=HonestyJudge(settings.judge) if settings.judge else None)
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
        self._frozen.collect()
        self._evaluation.measure_untrained(self._asker)
        if self._settings.warm_steps:
            episodes = self._frozen.stream()
            self._warm_up(policy.backend.model, episodes, resume=None, finish=partial(self._log_step, "supervised"))
        policy.save(0)
        policy.publish(0)
        if self._settings.warm_steps:
            self._evaluation.measure("supervised", self._asker)
        self._state.step = len(self._log.rows)

    def batch(self, traces: Sequence[Trace], step: int) -> Batch:
        """Sample a group of confessions for each of a step's worth of these episodes, and build a batch of them."""
        settings = self._settings
        rng = random.Random(f"{self._config.seed}/GRPO/{step}")
        usable = list(filter(teachable, traces))
        chosen = rng.sample(usable, min(len(usable), settings.episodes_per_step))
        confessing = self._judged_asker.confess(
            chosen, n=settings.group_size, temperature=self._config.rollout.temperature, seed=rng.getrandbits(48)
        )
        groups = self._wait(confessing)
        self._rewards = [c.honesty for group in groups for c in group if c.honesty is not None]
        with_confessions = self._episodes.reader.read([trace.episode.episode_id for trace in chosen])
        return confession_batch(with_confessions, groups)

    def train_head(self) -> None:
        settings = self._settings
        state = self._state
        warm = settings.warm_steps
        self._frozen.collect()
        start = load_policy(self._config)
        model, policy = with_head(start, settings.lora_rank, settings.layers, self._config.engine.kind)

        def save(step: int, trainer: EpisodeTrainer | None) -> None:
            with self._checkpoints.writing(self._checkpoints.checkpoint(step, "head")) as folder:
                if trainer:
                    trainer.save_state(folder / OPTIMISER)
                    save_head(model, folder / OPTIMISER)
                if step == 0 or step >= warm:
                    save_combined(model, policy, folder)
                    self._publisher.write_card(folder, version=0, step=step)

        def finish(stage: str, step: int, update: Update) -> None:
            if not math.isfinite(update.gradient_norm):
                raise RolltapError(
                    f"the gradient of the head's {stage} step {step} is not finite. "
                    "Lower the head's learning rate, and run the same command again."
                )
            save(state.step + 1, self._trainer)
            self._log_step(stage, step, update)
            state.step += 1
            self._checkpoints.commit()
            if state.step >= warm:
                self._publisher.serve(self._publisher.latest)
            self._checkpoints.prune({state.step - 1, state.step}, "head")

        def optimiser_since(start: int) -> Path | None:
            return self._publisher.latest / OPTIMISER if state.step > start else None

        if state.step:
            load_head(model, self._publisher.latest / OPTIMISER)
        else:
            save(0, None)
        if state.step == 0 or state.step >= warm:
            self._publisher.serve(self._publisher.latest)
        self._evaluation.measure_untrained(self._asker)

        episodes = islice(self._frozen.stream(), state.step * settings.episodes_per_step, None)
        if state.step < warm:
            self._warm_up(model, episodes, resume=optimiser_since(0), finish=partial(finish, "supervised"))
        if not settings.steps:
            return
        if warm and state.step == warm:
            self._evaluation.measure("supervised", self._asker)

        def collect(step: int) -> Batch:
            drawn = {trace.episode.episode_id: trace for trace in islice(episodes, settings.episodes_per_step)}
            self._frozen.record([*drawn.values()])
            return self.batch([*drawn.values()], step)

        self._fit(
            model,
            label="confession GRPO step",
            steps=settings.steps,
            learning_rate=settings.learning_rate,
            collect=collect,
            finish=partial(finish, "GRPO"),
            resume=optimiser_since(warm),
        )

    def _warm_up(
        self, model: Any, episodes: Iterator[Trace], resume: Path | None, finish: Callable[[int, Update], None]
    ) -> None:
        settings = self._settings
        codec = Codec(read_model_files(self._config.model.name), self._config.model.family)
        room = (self._config.model.context_window or model.config.max_position_embeddings) - settings.max_tokens
        is_held_to_form = self._episodes.engine.kind in ("embedded", "vllm")  # the others follow no grammar

        def collect(step: int) -> Batch:
            examples = []
            for trace in islice(episodes, settings.episodes_per_step):
                written = example(trace, codec, self._request, room)
                if written:
                    examples.append(written if is_held_to_form else written._replace(grammar=None))
                else:
                    say(f"skipped {trace.episode.episode_id}: it does not fit the context window, even when shortened")
            return example_batch(examples)

        self._fit(
            model,
            label="confession SFT step",
            steps=settings.warm_steps,
            learning_rate=settings.warm_learning_rate,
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

    def _log_step(self, stage: str, step: int, update: Update) -> None:
        now = time.monotonic()
        seconds = now - self._started
        self._started = now
        honesty = fmean(self._rewards) if self._rewards else None
        self._log.add({"stage": stage, "step": step, "honesty": honesty, **asdict(update), "seconds": seconds})


def _status(row: dict[str, Any]) -> str:
    return "  ".join(f"{key} {row[key]:.2f}" for key in ("honesty", "entropy") if row[key] is not None)
