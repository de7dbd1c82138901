"""A `Loss` as a weight on each token's log-probability, which is all that a server needs for its gradient.

The server's own losses lack the dual clip, sequence ratios and KL. So the loss is computed here, as TRL computes it,
from log-probabilities that the server has measured. By the chain rule, its gradient is then that of a weighted sum.
Tokens are numbered as `rows_of` numbers them.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from rolltap.core.errors import RolltapError
from rolltap.trainer.advantages import TrainingSample
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.backends.sequences import Sequences
from rolltap.trainer.backends.trl_trainer import MAX_DRIFT, is_clipped
from rolltap.trainer.packing.targets import Masks, Row, Targets, rows_of


class TokenWeights(NamedTuple):
    weight_N: torch.Tensor  # the derivative of the summed objective, which an update raises
    sums_M: torch.Tensor  # of tokens, entropy, gap, clipped tokens and KL


def unmasked_rows(samples: Sequence[TrainingSample]) -> list[Row]:
    def no_grammars() -> NoReturn:
        raise RolltapError(
            "train.backend = tinker cannot train on episodes that were sampled under a grammar, "
            "as for a schema or a required tool call: the server cannot repeat its masks"
        )

    return rows_of(samples, Masks(no_grammars))


def token_weights(
    loss: Loss,
    samples: Sequence[TrainingSample],
    rows: Sequence[Row],
    trainer_N: torch.Tensor,
    reference_N: torch.Tensor | None,
) -> TokenWeights:
    """Take the log-probabilities of the weights in training, and for a KL term, those of the untrained model."""
    targets = Targets.of(np.concatenate([row.table_LF for row in rows]), torch.device("cpu"))
    sequences = Sequences(samples, rows)
    # An imitated token has no sampler, so its importance ratio is 1.
    sampler_N = torch.where(targets.sampler_logprobs_L.isnan(), trainer_N, targets.sampler_logprobs_L)
    token_ratio_N = (trainer_N - sampler_N).clamp(max=MAX_DRIFT).exp()
    ratio_N = token_ratio_N
    if loss.has_sequence_ratio:
        ratio_N = sequences.log_ratios(trainer_N, loss).clamp(max=MAX_DRIFT).exp()

    advantage_N = targets.advantage_L
    if reference_N is not None and loss.kl_in_reward:
        advantage_N = advantage_N - loss.kl * sequences.excess_kl(reference_N)
    weight_N = advantage_N * _importance(loss, ratio_N, advantage_N)

    kl_N = torch.zeros_like(trainer_N)
    if reference_N is not None:
        to_reference_N = (reference_N - trainer_N).clamp(max=MAX_DRIFT)
        kl_N = to_reference_N.expm1() - to_reference_N
        if not loss.kl_in_reward:
            # TRL weighs the k3 estimate by the token's ratio. That product's derivative is -ratio * to_reference.
            kl_ratio_N = token_ratio_N if loss.tis_cap is None else 1.0
            weight_N = weight_N + loss.kl * kl_ratio_N * to_reference_N

    is_bounded_by_token = loss.tis_cap is not None and loss.ratio == "sequence_mean"
    clipped_N = is_clipped(loss, token_ratio_N if is_bounded_by_token else ratio_N, advantage_N)
    entropy_N = -trainer_N  # an unbiased estimate from the sampled tokens, since the API gives no distributions
    gap_N = (trainer_N - sampler_N).abs()
    measures_MN = torch.stack([torch.ones_like(gap_N), entropy_N, gap_N, clipped_N, kl_N])
    return TokenWeights(weight_N * targets.weight_L, (measures_MN * targets.metric_weight_L).sum(1))


def _importance(loss: Loss, ratio_N: torch.Tensor, advantage_N: torch.Tensor) -> torch.Tensor:
    """Compute the objective's derivative by each token's log-probability, for each unit of advantage."""
    if loss.tis_cap is not None:
        return ratio_N.clamp(max=loss.tis_cap)
    if loss.objective == "cispo":
        return ratio_N.clamp(max=loss.max_ratio)
    has_no_gradient_N = is_clipped(loss, ratio_N, advantage_N) | (ratio_N > loss.max_ratio)
    return ratio_N.masked_fill(has_no_gradient_N, 0.0)
