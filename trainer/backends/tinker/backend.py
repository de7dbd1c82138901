"""The backend that trains a LoRA adapter through the Tinker API, with the TRL backend's loss and optimiser settings.

An update takes two passes on the server. The first measures log-probabilities, from which loss.py weighs each token.
The second takes the gradient of that weighted sum.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import tinker
import torch
from numpy.typing import NDArray

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.engines.tinker.weights import read_weights, write_weights
from rolltap.orchestrator.config import Config
from rolltap.trainer.advantages import Batch
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.backends.base import Update
from rolltap.trainer.backends.tinker.handover import published_folder
from rolltap.trainer.backends.tinker.loss import token_weights, unmasked_rows
from rolltap.trainer.backends.tinker.session import Session
from rolltap.trainer.checkpoints import OPTIMISER
from rolltap.trainer.packing.targets import Row

# TRL's defaults. SkyRL's JAX backend does not clip.
ADAM = tinker.AdamParams(beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0, grad_clip_norm=1.0)

_UPDATES_FILE = "updates"  # their number so far, which sets the learning rate
_GRADIENT_NORM_METRICS = ("unclipped_grad_l2:mean", "skyrl.ai/grad_norm")

Floats = NDArray[np.float32]


class TinkerBackend:
    def __init__(self, session: Session, config: Config, folder: Path, checkpoint: Path | None) -> None:
        self._session = session
        self._config = config
        self._folder = folder
        self._reference: tinker.SamplingClient | None = None
        self._updates = 0
        self._state: str | None = None  # the saved state that the model's weights are still those of
        start = checkpoint or config.model.adapter
        if start:
            self._state = read_weights(start, config.model.name).path
        resumes = bool(checkpoint and (checkpoint / OPTIMISER).is_dir())
        if checkpoint and resumes:
            self._updates = _read_updates(checkpoint / OPTIMISER / _UPDATES_FILE)
        self._trainer = session.load(self._state, with_optimiser=resumes)

    def step(self, batch: Batch, loss: Loss) -> Update:
        update, data = self._measure(batch, loss)
        if data:
            self._state = None
            update = replace(update, gradient_norm=self._session.wait("take a step", self._optimise(data)))
        self._updates += 1
        return update

    def rehearse(self, batch: Batch, loss: Loss) -> Update:
        """Run only the first pass, since the API cannot discard a gradient. Its norm is given as 0."""
        update, _ = self._measure(batch, loss)
        return update

    def save(self, folder: Path, optimiser: bool) -> None:
        weights = self._session.save_state(self._trainer, f"update-{self._updates}")
        self._state = weights.path
        write_weights(folder, weights)
        if optimiser:
            (folder / OPTIMISER).mkdir()
            (folder / OPTIMISER / _UPDATES_FILE).write_text(str(self._updates))

    def publishable(self, checkpoint: Path) -> Path:
        """SkyRL samples only a loaded model's latest weights, so an earlier checkpoint is loaded first."""
        state = read_weights(checkpoint, self._config.model.name).path
        if state != self._state:
            self._trainer = self._session.load(state)
            self._state = state
        folder = published_folder(self._folder)
        folder.mkdir(exist_ok=True)
        write_weights(folder, self._session.save_for_sampling(self._trainer, checkpoint.name))
        self._session.prune()
        return folder

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Report nothing: `train.report_to` is refused."""

    def _measure(self, batch: Batch, loss: Loss) -> tuple[Update, list[tinker.Datum]]:
        """Run the first pass. Returns the step's measures, and the data of the second pass."""
        if loss.kl:
            batch = batch.with_ties_trained()
        trained = [row for row in batch.trained if 1 in row.sample.loss_mask]
        samples = trained + [row for row in batch.metrics_only if 1 in row.sample.loss_mask]
        if not samples:
            return Update(entropy=None, logprob_gap=None, trained_tokens=0, gradient_norm=0.0), []
        rows = unmasked_rows(samples)
        logprobs = self._session.wait("run a forward pass", self._forward(rows))
        reference_N = None
        if loss.kl:
            reference = self._session.wait("score with the untrained model", self._score_untrained(rows))
            reference_N = _at_targets(rows, reference)
        weight_N, sums_M = token_weights(loss, samples, rows, _at_targets(rows, logprobs), reference_N)

        weights = (weight_N / max(batch.tokens, 1)).split([len(row.position_L) for row in rows])
        data = [self._datum(rows[at], logprobs[at], weights[at].numpy(), len(trained)) for at in range(len(trained))]
        tokens, entropy, gap, clipped, kl = sums_M.tolist()
        update = Update(
            entropy=entropy / tokens,
            logprob_gap=gap / tokens,
            trained_tokens=sum(sum(row.sample.loss_mask) for row in trained),
            gradient_norm=0.0,
            clipped=clipped / tokens,
            kl=kl / tokens if loss.kl else None,
        )
        return update, data

    def _datum(self, row: Row, logprobs_T: Floats, weight_L: Floats, count: int) -> tinker.Datum:
        """Ask for importance sampling against the trainer's own log-probabilities. Every ratio is then 1."""
        advantages_T = np.zeros_like(logprobs_T)
        advantages_T[row.position_L - 1] = weight_L
        if not self._session.server.is_skyrl:
            return _datum(row, logprobs=logprobs_T, advantages=advantages_T)
        # The API's losses are sums, but SkyRL's JAX backend divides by each sample's total weight, and by the number
        # of samples. These weights make that divisor 1. They cancel out on its other backends, which do sum.
        scale = count * len(logprobs_T)
        weights_T = np.full_like(logprobs_T, 1 / scale)
        return _datum(row, logprobs=logprobs_T, advantages=advantages_T * scale, weights=weights_T)

    async def _forward(self, rows: Sequence[Row]) -> list[Floats]:
        data = [_datum(row, weights=np.zeros(len(row.ids_T) - 1, np.float32)) for row in rows]
        result = await self._trainer.forward(data, "cross_entropy").result_async()
        logprobs = [np.array(output["logprobs"].data, np.float32) for output in result.loss_fn_outputs]
        _require_whole(rows, logprobs)
        return logprobs

    async def _score_untrained(self, rows: Sequence[Row]) -> list[Floats]:
        if not self._reference:
            service = self._session.server.service
            self._reference = await service.create_sampling_client_async(base_model=self._config.model.name)
        prompts = [tinker.ModelInput.from_ints(row.ids_T.tolist()) for row in rows]
        scored = await asyncio.gather(*map(self._reference.compute_logprobs_async, prompts))
        # The first token has none. Some servers give None for it, and SkyRL's JAX backend leaves it out.
        logprobs = [
            np.array(values[1 - len(row.ids_T) :], np.float32) for row, values in zip(rows, scored, strict=True)
        ]
        _require_whole(rows, logprobs)
        return logprobs

    async def _optimise(self, data: list[tinker.Datum]) -> float:
        """Run the second pass and the optimiser. Returns the gradient's norm, before clipping."""
        train = self._config.train
        learning_rate = train.learning_rate * max(0.0, 1 - self._updates / train.steps)
        # Both are sent at once. A run that was killed between them would leave its gradient on the server.
        backward = self._trainer.forward_backward(data, "importance_sampling")
        stepping = self._trainer.optim_step(ADAM.model_copy(update={"learning_rate": learning_rate}))
        _, stepped = await asyncio.gather(backward.result_async(), stepping.result_async())
        metrics = stepped.metrics or {}
        for name in _GRADIENT_NORM_METRICS:
            if name in metrics:
                return metrics[name]
        raise EngineError(f"it gave no gradient norm, so a step that diverged could not be told. It gave {metrics}")


def _datum(row: Row, **inputs_T: Floats) -> tinker.Datum:
    """Each input is by position, and is about the token that follows it."""
    inputs = {name: tinker.TensorData.from_numpy(value_T) for name, value_T in inputs_T.items()}
    inputs["target_tokens"] = tinker.TensorData.from_numpy(row.ids_T[1:])
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(row.ids_T[:-1].tolist()), loss_fn_inputs=inputs)


def _at_targets(rows: Sequence[Row], logprobs: Sequence[Floats]) -> torch.Tensor:
    """Gather the log-probabilities of the tokens that carry loss."""
    picked = [logprobs_T[row.position_L - 1] for row, logprobs_T in zip(rows, logprobs, strict=True)]
    return torch.from_numpy(np.concatenate(picked))


def _require_whole(rows: Sequence[Row], logprobs: Sequence[Floats]) -> None:
    if [len(row.ids_T) - 1 for row in rows] != [len(logprobs_T) for logprobs_T in logprobs]:
        raise EngineError("it did not give a log-probability for each token")


def _read_updates(file: Path) -> int:
    try:
        return int(file.read_text())
    except (OSError, ValueError) as error:
        raise RolltapError(f"{file} is missing or damaged. Start again with --fresh.") from error
