"""The tokens that carry loss, in flat arrays with no padding."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rolltap.trainer.advantages import Weighted


class Row(NamedTuple):
    ids_T: NDArray[np.int64]
    position_L: NDArray[np.int64]
    table_L4: NDArray[np.float64]  # the columns are the fields of `Targets`

    @classmethod
    def of(cls, weighted: Weighted) -> "Row":
        sample = weighted.sample
        ids_T, position_L = np.array(sample.input_ids, np.int64), np.flatnonzero(sample.loss_mask[1:]) + 1
        recorded_L = np.array(sample.logprobs)[position_L] if sample.logprobs else np.nan
        columns = np.broadcast_arrays(ids_T[position_L], recorded_L, weighted.advantage, weighted.stands_for)
        return cls(ids_T, position_L, np.stack(columns, axis=1, dtype=np.float64))


class Targets(NamedTuple):
    token_L: torch.Tensor
    recorded_L: torch.Tensor  # the sampler's log-probability. NaN where no one sampled the token
    advantage_L: torch.Tensor
    stands_for_L: torch.Tensor

    @classmethod
    def of(cls, table_L4: NDArray[np.float64], device: torch.device) -> "Targets":
        token_L, *rest = torch.from_numpy(table_L4).T
        return cls(token_L.long().to(device), *(column_L.float().to(device) for column_L in rest))
