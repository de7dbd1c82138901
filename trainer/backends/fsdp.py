"""The TRL backend on a model that FSDP2 shards: for several ranks, and for full fine-tuning on any number of them.

Every rank has one of these backends. Rank 0's belongs to the loop, and sends each call to the other ranks, which make
the same call. Rank 0 writes checkpoints whole, so any number of ranks can resume from one.
"""

import copy
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from msgspec import Struct

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.gateway.engines.embedded.models import choose_dtype, load_text_model
from rolltap.orchestrator.config import Config
from rolltap.trainer.advantages import Batch
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.backends.base import Update
from rolltap.trainer.backends.float32_logits import use_float32_logits
from rolltap.trainer.backends.lockstep import Lockstep
from rolltap.trainer.backends.ranks import Ranks
from rolltap.trainer.backends.shards import whole
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, with_adapter
from rolltap.trainer.checkpoints import OPTIMISER
from rolltap.trainer.confession.adapter import require_plain


class _Open(Struct, tag=True):
    config: dict[str, Any]  # what a trainer reads of it
    folder: str
    checkpoint: str | None


class _Step(Struct, tag=True):
    batch: Batch
    loss: Loss


class _Rehearse(_Step):
    pass


class _Save(Struct, tag=True):
    folder: str
    optimiser: bool


_Order = _Open | _Step | _Rehearse | _Save


class FsdpBackend:
    def __init__(self, config: Config, folder: Path, checkpoint: Path | None, ranks: Ranks) -> None:
        self._ranks = ranks
        self._is_full = config.train.weights == "full"
        start = str(checkpoint.absolute()) if checkpoint else None
        with self._on_every_rank(_Open(_trainer_settings(config), str(folder.absolute()), start)):
            self._open(config, folder, checkpoint)

    def step(self, batch: Batch, loss: Loss) -> Update:
        with self._on_every_rank(_Step(batch, loss)):
            return self.trainer.step(batch, loss)

    def rehearse(self, batch: Batch, loss: Loss) -> Update:
        with self._on_every_rank(_Rehearse(batch, loss)):
            update = self.trainer.accumulate(batch, loss)
        self.model.zero_grad()
        return update

    def save(self, folder: Path, optimiser: bool) -> None:
        writes = self._ranks.rank == 0
        with self._on_every_rank(_Save(str(folder), optimiser)):
            if self._is_full:
                self._save_model(folder, writes)
            else:
                self.model.save_pretrained(folder, save_embedding_layers=False, is_main_process=writes)
            self._ranks.wait_for_all()
            if optimiser:
                self.trainer.save_state(folder / OPTIMISER, writes)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        self.trainer.record(step, metrics)

    @contextmanager
    def _on_every_rank(self, order: _Order) -> Iterator[None]:
        with self._ranks.together():
            if self._ranks.rank == 0 and self._ranks.size > 1:
                self._ranks.send(msgspec.msgpack.encode(order))
            yield

    def _open(self, config: Config, folder: Path, checkpoint: Path | None) -> None:
        """Load the model into the CPU's memory, from where only this rank's shards go to its device."""
        ranks = self._ranks
        dtype = choose_dtype(config.model.dtype, ranks.mesh.device_type)
        transformers.set_seed(config.seed)
        if self._is_full:  # in float32, since bfloat16 would round most of an update away
            self.model = load_text_model(str(checkpoint or config.model.name), torch.float32).requires_grad_(True)
        else:
            base = load_text_model(config.model.name, dtype).requires_grad_(False)
            self.model = with_adapter(base, config, checkpoint)
            if config.head_rank:
                require_plain(self.model)
        if dtype != torch.float32:
            use_float32_logits(self.model)
        self._model_config = copy.deepcopy(self.model.config)  # TRL changes the model's own

        ranks.wait_for_all()
        lockstep = Lockstep(self.model, ranks, compute_dtype=dtype if self._is_full else None)
        self.trainer = EpisodeTrainer(config, self.model, folder, reports=ranks.rank == 0, lockstep=lockstep)
        if checkpoint and (checkpoint / OPTIMISER).exists():
            self.trainer.load_state(checkpoint / OPTIMISER)
        ranks.wait_for_all()

    def _save_model(self, folder: Path, writes: bool) -> None:
        weights = self.model.state_dict(keep_vars=True)
        gathered = {}  # by identity, so that tied weights stay one tensor
        for weight in {id(weight): weight for weight in weights.values()}.values():
            value = whole(weight.detach())
            if writes:
                gathered[id(weight)] = value.cpu()
        if writes:
            state = {name: gathered[id(weight)] for name, weight in weights.items()}
            self.model.save_pretrained(folder, state_dict=state)
            self._model_config.save_pretrained(folder)


def follow(ranks: Ranks) -> None:
    """On every rank but 0: make the calls that rank 0's backend makes, until the training has ended."""
    backend = None
    while data := ranks.receive():
        order: _Order = msgspec.msgpack.decode(data, type=_Order)
        if isinstance(order, _Open):
            backend = None  # so that its memory is free for the next
            backend = _opened(order, ranks)
            continue
        assert backend
        match order:
            case _Rehearse():
                backend.rehearse(order.batch, order.loss)
            case _Step():
                backend.step(order.batch, order.loss)
            case _Save():
                backend.save(Path(order.folder), order.optimiser)


def _opened(order: _Open, ranks: Ranks) -> FsdpBackend:
    gc.collect()
    for folder in filter(None, (order.folder, order.checkpoint)):
        if not Path(folder).is_dir():
            raise RolltapError(f"rank {ranks.rank} cannot see {folder}. Put `runs` on a file system that all share.")
    config = validated(Config, order.config, f"rank 0's config, on rank {ranks.rank}")
    checkpoint = Path(order.checkpoint) if order.checkpoint else None
    return FsdpBackend(config, Path(order.folder), checkpoint, ranks)


def _trainer_settings(config: Config) -> dict[str, Any]:
    """Rank 0 sizes the batches, and gives each stage its own schedule, so the others cannot use their own config."""
    settings = config.model_dump(mode="json", include={"name", "seed", "model", "rollout", "train"})
    return settings | {"engine": {"kind": config.engine.kind}}
