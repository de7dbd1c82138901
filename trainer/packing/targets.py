"""The tokens that carry loss, in flat arrays with no padding."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.embedded.masks import GrammarError, Grammars, masked
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import TrainingSample


class Masks:
    """The token masks that a batch was sampled under. Each distinct one is kept once, by a number. 0 is no mask."""

    def __init__(self, grammars: Callable[[], Grammars]) -> None:
        self._grammars = grammars
        self._masks: list[bytes | None] = [None]
        self._numbers: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._masks)

    def of(self, numbers: NDArray[np.int64]) -> list[bytes | None]:
        return [self._masks[number] for number in numbers]

    def replay(self, sample: Sample) -> NDArray[np.int64]:
        """Follow each reply through its grammar again. Returns a mask's number for each token that carries loss."""
        number_T = np.zeros(len(sample.input_ids), np.int64)
        try:
            for constraint in sample.constraints:
                matcher = self._grammars().matcher(constraint.grammar)
                for position in range(constraint.start, constraint.end):
                    if position > constraint.start:
                        matcher.advance(sample.input_ids[position - 1])
                    if sample.loss_mask[position]:
                        number_T[position] = self._number(matcher.mask())
        except GrammarError as error:
            raise RolltapError(f"episode {sample.episode_id} does not fit its recorded grammar: {error}") from error
        return number_T

    def _number(self, mask: bytes) -> int:
        if mask not in self._numbers:
            self._numbers[mask] = len(self._masks)
            self._masks.append(mask)
        return self._numbers[mask]


class Row(NamedTuple):
    ids_T: NDArray[np.int64]
    position_L: NDArray[np.int64]
    table_LF: NDArray[np.float64]  # the columns are the fields of `Targets`
    mask_L: NDArray[np.int64]  # numbers in `Masks`


def rows_of(samples: Sequence[TrainingSample], masks: Masks) -> list[Row]:
    """Make a row of each sample. The tokens that carry loss are numbered through all the rows, in order."""
    rows = []
    count = 0
    for weighted in samples:
        sample = weighted.sample
        ids_T = np.array(sample.input_ids, np.int64)
        position_L = np.flatnonzero(sample.loss_mask[1:]) + 1
        sampler_logprobs_L = np.array(sample.logprobs)[position_L] if sample.logprobs else np.nan
        index_L = count + np.arange(len(position_L))
        own_advantage_L = np.array(weighted.token_advantages)[position_L] if weighted.token_advantages else 0.0
        of_sample = weighted.advantage + own_advantage_L, weighted.weight, weighted.metric_weight
        columns = np.broadcast_arrays(ids_T[position_L], index_L, sampler_logprobs_L, *of_sample)
        table_LF = np.stack(columns, axis=1, dtype=np.float64)
        rows.append(Row(ids_T, position_L, table_LF, mask_L=masks.replay(sample)[position_L]))
        count += len(position_L)
    return rows


class Targets(NamedTuple):
    token_L: torch.Tensor
    index_L: torch.Tensor  # its number among the tokens of all the rows, which is the same in every pass
    sampler_logprobs_L: torch.Tensor  # the sampler's log-probability. NaN where no one sampled the token
    advantage_L: torch.Tensor
    weight_L: torch.Tensor
    metric_weight_L: torch.Tensor

    @classmethod
    def of(cls, table_LF: NDArray[np.float64], device: torch.device) -> "Targets":
        token_L, index_L, *rest = torch.from_numpy(table_LF).T
        values = (column_L.float().to(device) for column_L in rest)
        return cls(token_L.long().to(device), index_L.long().to(device), *values)


def token_logprobs(
    logits_CV: torch.Tensor, masks: Sequence[bytes | None], row_L: torch.Tensor, token_L: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's log-probability and entropy, by its row of logits and that row's mask."""
    logprobs_CV = masked(logits_CV, masks).log_softmax(-1)
    with torch.no_grad():
        entropy_C = -logprobs_CV.exp().mul_(logprobs_CV).sum(-1)
    # Not by indexing, whose backward pass adds in no fixed order: a resumed run must repeat an unbroken one.
    return logprobs_CV.flatten().index_select(0, row_L * logprobs_CV.shape[1] + token_L), entropy_C[row_L]
