"""What a loss needs to know of whole sequences, worked out before their tokens are dealt into passes.

A sequence is an episode, however many chains it has. Tokens are numbered as `rows_of` numbers them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from rolltap.trainer.advantages import TrainingSample
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.packing.targets import Row, Targets


class Sequences:
    """Sums are taken on the CPU, in a fixed order: a resumed run must repeat an unbroken one."""

    def __init__(self, samples: Sequence[TrainingSample], rows: Sequence[Row]) -> None:
        episodes = [weighted.sample.episode_id for weighted in samples]
        _, first_sample_S, sequence_B = np.unique(episodes, return_index=True, return_inverse=True)
        _, self._group_S = np.unique([samples[index].group for index in first_sample_S], return_inverse=True)
        self._sequence_N = np.repeat(sequence_B, [len(row.position_L) for row in rows])
        targets = Targets.of(np.concatenate([row.table_LF for row in rows]), torch.device("cpu"))
        self._sampler_logprobs_N = targets.sampler_logprobs_L

    def log_ratios(self, logprobs_N: torch.Tensor, loss: Loss) -> torch.Tensor:
        """Give each token the logarithm of its sequence's ratio to the sampler."""
        log_ratio_N = self._token_log_ratios(logprobs_N)
        length_S = np.bincount(self._sequence_N)
        if loss.ratio == "sequence":
            log_ratio_S = self._sums(log_ratio_N)
        elif loss.tis_cap is None:
            log_ratio_S = self._sums(log_ratio_N) / length_S
        else:  # TRL truncates each token's weight, and GSPO's ratio then spreads their mean over the sequence
            truncated_N = log_ratio_N.exp().clamp(max=loss.tis_cap)
            log_ratio_S = torch.from_numpy(self._sums(truncated_N) / length_S).log().numpy()
        return torch.from_numpy(log_ratio_S[self._sequence_N]).to(logprobs_N)

    def excess_kl(self, reference_N: torch.Tensor) -> torch.Tensor:
        """Give each token its sequence's KL to the reference, less the mean of the others in its group.

        A sequence that is alone in its group has no baseline, and gets 0.
        """
        kl_S = -self._sums(self._token_log_ratios(reference_N))
        others_S = np.bincount(self._group_S)[self._group_S] - 1
        others_kl_S = np.bincount(self._group_S, weights=kl_S)[self._group_S] - kl_S
        excess_S = np.where(others_S > 0, kl_S - others_kl_S / np.maximum(others_S, 1), 0.0)
        return torch.from_numpy(excess_S[self._sequence_N]).to(reference_N)

    def _token_log_ratios(self, logprobs_N: torch.Tensor) -> torch.Tensor:
        is_imitated_N = self._sampler_logprobs_N.isnan()
        return (logprobs_N.cpu() - self._sampler_logprobs_N).masked_fill(is_imitated_N, 0.0)

    def _sums(self, value_N: torch.Tensor) -> NDArray[np.float64]:
        return np.bincount(self._sequence_N, weights=value_N.numpy()).astype(np.float64)
