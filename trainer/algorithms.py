"""What a step learns from its episodes. An algorithm turns traces into weighted samples, and names their loss.

To add one, subclass `rolltap.GRPO`, override `advantages`, and set `train.algorithm` to `file.py:ClassName`.
examples/algorithm/dr_grpo.py is a short example. To try one with no model, call its `batch` on traces like those of
tests/trainer/test_advantages.py:

    choose_algorithm(load_config("smoke", ["train.algorithm=file.py:ClassName"])).batch(traces)
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from rolltap.core.errors import RolltapError
from rolltap.core.plugins import load_plugin
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.orchestrator.config import Config
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch, TrainingSample, advantages, build_batch
from rolltap.trainer.data.sft import examples


@dataclass(frozen=True)
class Loss:
    """PPO's clipped objective, summed over a batch's tokens and divided by `Batch.tokens`.

    The ratio is of the trainer's probability to the sampler's. To weigh a sample more, scale its advantage.
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    # PPO's clip leaves the ratio unbounded where the advantage is negative, so one stale token could be the gradient.
    max_ratio: float = 3.0
    temperature: float | None = None  # None: rollout.temperature
    kl: float = 0.0  # the coefficient of KL to the untrained model. `train.kl` sets it


PPO_CLIP = Loss()


class Algorithm(Protocol):
    """What the loop needs from an algorithm. `train.algorithm` names a class, which is called with the run's config."""

    @property
    def loss(self) -> Loss: ...

    def batch(self, traces: Sequence[Trace]) -> Batch:
        """Turn a step's episodes into `TrainingSample`s, as `build_batch` does. Both are in advantages.py.

        The same traces must give the same batch, because a resumed run may call it again. A task with no sample in
        `Batch.trained` counts as tied, so `TaskSampler` may skip it for some rounds.
        """


class GRPO:
    """Group relative policy optimisation.

    It departs from the textbook in one way: the loss is a mean over the step's tokens.
    """

    loss = PPO_CLIP

    def __init__(self, config: Config) -> None:
        self.config = config

    def advantages(self, rewards: Sequence[float]) -> Sequence[float]:
        """Return an advantage for each scored episode of a group, in order.

        Lower tiers' scores, such as a judge's, then move equal advantages apart by up to `TIE_BREAK` each. If all
        are still 0, the group is not trained on.
        """
        return advantages(rewards)

    def batch(self, traces: Sequence[Trace]) -> Batch:
        return build_batch(traces, self.advantages)


class Imitation:
    """SFT. With an advantage of 1 and no sampler to compare with, the gradient is that of the log-likelihood."""

    loss = Loss(temperature=1.0)

    def __init__(self, config: Config) -> None:
        self._codec = Codec(read_model_files(config.model.name), config.model.family)

    def batch(self, traces: Sequence[Trace]) -> Batch:
        rows = [TrainingSample(sample, 1.0) for trace in traces for sample in examples(trace, self._codec)]
        tokens = sum(sum(row.sample.loss_mask) for row in rows)
        return Batch(trained=rows, metrics_only=[], tokens=tokens, groups=len(traces), tied_groups=0)


ALGORITHMS = {"grpo": GRPO}


@dataclass(frozen=True)
class _Configured:
    """An algorithm whose loss the run's settings have changed."""

    algorithm: Algorithm
    loss: Loss

    def batch(self, traces: Sequence[Trace]) -> Batch:
        return self.algorithm.batch(traces)


def choose_algorithm(config: Config) -> Algorithm:
    """Build the algorithm that the config names: a shipped one, or the user's own by import path."""
    if config.stored and config.stored.method == "finetune":
        return Imitation(config)
    algorithm = _build(config)
    if not config.train.kl:
        return algorithm
    return _Configured(algorithm, replace(algorithm.loss, kl=config.train.kl))


def _build(config: Config) -> Algorithm:
    name = config.train.algorithm
    if name in ALGORITHMS:
        return ALGORITHMS[name](config)
    if ":" not in name:
        raise RolltapError(f"train.algorithm: {name!r} is not {', '.join(ALGORITHMS)}, or file.py:name")
    build = load_plugin(name, "train.algorithm")
    advice = "The easiest way is to subclass rolltap.GRPO, and override its `advantages`."
    try:
        inspect.signature(build).bind(config)
    except TypeError:
        raise RolltapError(f"train.algorithm: {name} must take one argument, the run's config. {advice}") from None
    except ValueError:  # it has no signature to check
        pass
    algorithm: Algorithm = build(config)
    loss = getattr(algorithm, "loss", None)
    if not hasattr(algorithm, "batch") or not isinstance(loss, Loss):
        raise RolltapError(
            f"train.algorithm: {name} needs a `batch` method, and a `loss` that is a rolltap.Loss. {advice}"
        )
    return algorithm
