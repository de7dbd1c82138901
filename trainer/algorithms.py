"""What a step learns from its episodes. An algorithm turns traces into weighted samples, and names their loss.

To add one, subclass `rolltap.GRPO`, override `advantages`, and set `train.algorithm` to `file.py:ClassName`.
examples/algorithm/dr_grpo.py is a short example. To try one with no model, call its `batch` on traces like those of
tests/trainer/test_advantages.py:

    choose_algorithm(load_config("smoke", ["train.algorithm=file.py:ClassName"])).batch(traces)
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, get_args

from rolltap.core.errors import RolltapError
from rolltap.core.plugins import load_plugin
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.orchestrator.config import Config
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import (
    Batch,
    TrainingSample,
    advantages,
    build_batch,
    centred,
    leave_one_out,
    mean_by_episode,
)
from rolltap.trainer.data.sft import examples

Objective = Literal["ppo", "cispo"]
Ratio = Literal["token", "sequence_mean", "sequence"]


@dataclass(frozen=True)
class Loss:
    """A policy-gradient objective, summed over a batch's tokens by their weights and divided by `Batch.tokens`.

    The ratio is of the trainer's probability to the sampler's. By default the objective is PPO's clipped one.
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    # PPO's clip leaves the ratio unbounded where the advantage is negative, so one stale token could be the gradient.
    max_ratio: float = 3.0
    temperature: float | None = None  # None: rollout.temperature
    kl: float = 0.0  # the coefficient of KL to the untrained model. `train.kl` sets it
    # Take an episode's KL from its reward, with a leave-one-out baseline. Otherwise KL is a term of each token's loss.
    kl_in_reward: bool = False
    objective: Objective = "ppo"  # "cispo" clips nothing away: it weighs each token by its ratio, up to `max_ratio`
    # Whose ratio a token gets: its own, the geometric mean over its episode, or the product over its episode.
    ratio: Ratio = "token"
    # Truncated importance sampling, which `train.tis_cap` sets. As in TRL, the objective's ratio is then to the
    # weights before this update, so it is 1, and the ratio to the sampler is a weight, up to this cap.
    tis_cap: float | None = None

    def __post_init__(self) -> None:
        for name, choices in (("objective", get_args(Objective)), ("ratio", get_args(Ratio))):
            if getattr(self, name) not in choices:
                raise RolltapError(f"rolltap.Loss: {name} is {getattr(self, name)!r}. Use {' or '.join(choices)}.")

    @property
    def has_sequence_ratio(self) -> bool:
        """Whether a token's ratio depends on the rest of its episode, which costs a pass with no gradient."""
        return self.ratio != "token"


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


class SequenceMeanGRPO(GRPO):
    """GRPO as DeepSeekMath has it: a mean over each episode's tokens, and then over the episodes."""

    def batch(self, traces: Sequence[Trace]) -> Batch:
        return mean_by_episode(super().batch(traces), traces)


class HardTasksFirst(GRPO):
    """GRPO, with advantages divided by the group's mean reward above its worst, in place of its spread.

    With rewards of 0 or 1 that is the gradient of the logarithm of each task's success rate, so a rare success counts
    for more. Under plain GRPO a small model stops trying what it finds hard, and those groups then tie at 0.
    """

    def advantages(self, rewards: Sequence[float]) -> Sequence[float]:
        differences = centred(rewards)
        mean_above_worst = -min(differences)
        return [difference / (mean_above_worst + 1e-4) for difference in differences]


class DAPO(GRPO):
    """DAPO's loss: a higher upper clip lets unlikely tokens grow. Long replies are neither masked nor penalised."""

    loss = Loss(clip_high=0.28)


class DrGRPO(GRPO):
    """GRPO without its two normalisations: by the spread of a group's rewards, and by the length of the replies."""

    def advantages(self, rewards: Sequence[float]) -> Sequence[float]:
        return centred(rewards)

    def batch(self, traces: Sequence[Trace]) -> Batch:
        return mean_by_episode(super().batch(traces), traces, divisor=self.config.rollout.max_tokens)


class CISPO(GRPO):
    """Caps a token's importance weight, where PPO's clip would drop its gradient."""

    loss = Loss(objective="cispo", max_ratio=5.0)


class GSPO(SequenceMeanGRPO):
    """Clips whole episodes, by the geometric mean of their tokens' ratios. That stays near 1, hence the bounds."""

    loss = Loss(clip_low=3e-4, clip_high=4e-4, ratio="sequence_mean")


class RLOO(GRPO):
    """REINFORCE with a leave-one-out baseline. A whole episode is one action, and KL is taken from its reward."""

    loss = Loss(max_ratio=math.inf, ratio="sequence", kl_in_reward=True)

    def advantages(self, rewards: Sequence[float]) -> Sequence[float]:
        return leave_one_out(rewards)

    def batch(self, traces: Sequence[Trace]) -> Batch:
        return mean_by_episode(super().batch(traces), traces, divisor=1)


class Imitation:
    """SFT. With an advantage of 1 and no sampler to compare with, the gradient is that of the log-likelihood."""

    loss = Loss(temperature=1.0)

    def __init__(self, config: Config) -> None:
        self._codec = Codec(read_model_files(config.model.name), config.model.family)

    def batch(self, traces: Sequence[Trace]) -> Batch:
        rows = [TrainingSample(sample, 1.0) for trace in traces for sample in examples(trace, self._codec)]
        tokens = sum(sum(row.sample.loss_mask) for row in rows)
        return Batch(trained=rows, metrics_only=[], tokens=tokens, groups=len(traces), tied_groups=0)


ALGORITHMS = {
    "grpo": GRPO,
    "grpo_sequence_mean": SequenceMeanGRPO,
    "grpo_hard_first": HardTasksFirst,
    "dapo": DAPO,
    "dr_grpo": DrGRPO,
    "cispo": CISPO,
    "gspo": GSPO,
    "rloo": RLOO,
}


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
    train, own = config.train, algorithm.loss
    loss = replace(own, kl=train.kl or own.kl, tis_cap=train.tis_cap or own.tis_cap)
    if config.shares_weights and (loss.has_sequence_ratio or loss.kl_in_reward):
        raise RolltapError(
            f"train.algorithm: {train.algorithm} takes an episode as one sequence, and its confessions are no part "
            "of that. Choose another algorithm, or set confession.weights = head."
        )
    return algorithm if loss == own else _Configured(algorithm, loss)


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
