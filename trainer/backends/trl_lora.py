"""The shipped backend in one process: a LoRA adapter, trained with TRL's loss and optimiser."""

from collections.abc import Mapping
from pathlib import Path

from rolltap.orchestrator.config import Config
from rolltap.trainer.advantages import Batch
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.backends.base import Update
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from rolltap.trainer.checkpoints import OPTIMISER
from rolltap.trainer.confession.adapter import require_plain


class TrlBackend:
    def __init__(self, config: Config, folder: Path, checkpoint: Path | None) -> None:
        self.model = load_policy(config, checkpoint)
        if config.head_rank:
            require_plain(self.model)
        self._trainer = EpisodeTrainer(config, self.model, folder, reports=True)
        if checkpoint and (checkpoint / OPTIMISER).exists():
            self._trainer.load_state(checkpoint / OPTIMISER)

    def step(self, batch: Batch, loss: Loss) -> Update:
        return self._trainer.step(batch, loss)

    def rehearse(self, batch: Batch, loss: Loss) -> Update:
        update = self._trainer.accumulate(batch, loss)
        self.model.zero_grad()
        return update

    def save(self, folder: Path, optimiser: bool) -> None:
        self.model.save_pretrained(folder, save_embedding_layers=False)
        if optimiser:
            self._trainer.save_state(folder / OPTIMISER)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        self._trainer.record(step, metrics)
