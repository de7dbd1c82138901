"""What the training loop needs from whatever computes its updates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from rolltap.orchestrator.config import Config
from rolltap.trainer.advantages import Batch
from rolltap.trainer.algorithms import Loss


@dataclass(frozen=True)
class Update:
    """Means over the step's sampled tokens, before the weights move. None if there were none."""

    entropy: float | None
    logprob_gap: float | None  # |sampler - trainer|
    trained_tokens: int
    gradient_norm: float
    clipped: float | None = None  # the share whose ratio to the sampler is out of bounds, so is clipped or capped
    kl: float | None = None  # to the untrained model, by the k3 estimator. None if the loss has no KL term


class Backend(Protocol):
    """Holds the weights that are trained, and their optimiser."""

    def step(self, batch: Batch, loss: Loss) -> Update:
        """Run the forward pass, the backward pass and the optimiser's step.

        A token's advantage is its sample's `advantage`, plus its own entry in any `token_advantages`. A user's own
        backend gets those only if it has the attribute `takes_token_advantages = True`.
        """

    def rehearse(self, batch: Batch, loss: Loss) -> Update:
        """Do all of `step` but the change of weights."""

    def save(self, folder: Path, optimiser: bool) -> None:
        """Write a PEFT adapter or a whole checkpoint. With `optimiser`, also what resuming needs, under optimiser/."""

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Report to what `train.report_to` names."""


@runtime_checkable
class RemoteBackend(Protocol):
    """A backend whose weights stay on the engine's server. Its checkpoints hold only their address."""

    def publishable(self, checkpoint: Path) -> Path:
        """Have the server make a checkpoint ready for sampling. Returns the folder that the engine is to load."""


OpenBackend = Callable[[Config, Path, Path | None], Backend]
"""Takes the config, the run's folder, and a checkpoint to start from, which may hold no optimiser."""
