"""The policy's two sides: the copy that is trained, and the engine that samples from it."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rolltap.gateway.settings import EngineSettings
from rolltap.traces.display import say
from rolltap.traces.errors import RolltapError, describe
from rolltap.trainer.advantages import build_batch
from rolltap.trainer.background import Background
from rolltap.trainer.collector import collector
from rolltap.trainer.confession.adapter import require_plain
from rolltap.trainer.grpo import EpisodeTrainer, load_policy
from rolltap.trainer.ledger import OPTIMISER, Ledger
from rolltap.trainer.ranks import Followers
from rolltap.trainer.run import Run

MAX_GAP = 0.1  # bfloat16 kernels differ by a few hundredths; beyond this, the engine has another distribution


class Policy:
    def __init__(self, run: Run, ledger: Ledger, background: Background, followers: Followers | None) -> None:
        """An outside engine must get through a trial step. If the vLLM that we started does not, embedded stands in."""
        self._run, self._ledger, self._background, self._followers = run, ledger, background, followers
        self.engine = run.config.engine
        self.fallback: str | None = None
        try:
            self._connect()
            if self.engine.kind != "embedded" and run.tasks["train"]:
                self._trial()
            return
        except (RolltapError, torch.OutOfMemoryError) as error:
            if self.engine.kind != "vllm" or self.engine.url:
                raise
            self.engine, self.fallback = EngineSettings(), describe(error)[:600]
        say(f"falling back to the embedded engine: {self.fallback}")
        background.close_services()
        self.release()  # the trainer's memory goes to the embedded engine
        self._connect()

    def save(self, step: int) -> None:
        with self._ledger.writing(self._ledger.checkpoint(step)) as folder:
            self.model.save_pretrained(folder, save_embedding_layers=False)
            if step:
                self.trainer.save_state(folder / OPTIMISER)

    def publish(self, step: int) -> None:
        self._background.wait(self.episodes.rollouts.gateway.publish(self._ledger.checkpoint(step), step))

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        self.trainer.record(step, metrics)

    @property
    def optimiser(self) -> Path | None:
        """The state to go on from."""
        return self._ledger.checkpoint(step) / OPTIMISER if (step := self._ledger.state.step) else None

    def release(self) -> None:
        vars(self).update(model=None, trainer=None)
        gc.collect()
        torch.cuda.empty_cache()

    def _connect(self) -> None:
        # The engine starts first: vLLM measures the free memory once, as it starts.
        config, step, background = self._run.config, self._ledger.state.step, self._background
        self.episodes = background.wait(background.services.enter_async_context(collector(self._run, self.engine)))
        self.model: Any = load_policy(config, self._ledger.checkpoint(step) if step else None)
        if config.head_rank:
            require_plain(self.model)
        self.trainer = EpisodeTrainer(
            config.as_scored, self.model, self._run.folder, reports=True, followers=self._followers
        )
        if not step:
            self.save(0)
        if step or self.engine.kind != "embedded":
            self.publish(step)

    def _trial(self) -> None:
        """All of a step but the change of weights."""
        batch = build_batch(self._background.wait(self.episodes.sample(self._run.tasks["train"][:2], "trial", 0)))
        gap = self.trainer.accumulate(replace(batch, trained=batch.trained + batch.probes, probes=[])).logprob_gap
        self.model.zero_grad()
        if gap is None or not gap < MAX_GAP:
            raise RolltapError(
                f"in a trial step, the engine's log-probabilities were {gap} from the trainer's. "
                "It needs the same model, and vLLM needs --logprobs-mode processed_logprobs."
            )
        say(f"trial step passed, with a log-probability gap of {gap:.1e}")
