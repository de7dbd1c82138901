"""Attention with a soft cap or with sinks, which PyTorch's fused kernels cannot compute.

Shapes are those of `attention`. Sampling and training share this code, so they round alike.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch.utils.checkpoint import checkpoint

SCORES_AT_ONCE = 1 << 25


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    softcap: float | None  # Gemma 2: scores pass through tanh, and stay within this
    sinks_A: torch.Tensor | None  # gpt-oss: each head has one more score, whose value is zero

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Read what a layer hands to transformers' attention interface."""
        return cls(scale=options["scaling"], softcap=options.get("softcap"), sinks_A=options.get("s_aux"))

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks_A is None

    def attend(
        self, query_HGQD: torch.Tensor, key_HKD: torch.Tensor, value_HKD: torch.Tensor, bias_QK: torch.Tensor | None
    ) -> torch.Tensor:
        """Attend a few queries at a time. The backward pass computes their scores again, so none is kept.

        A batch dimension may come first. With no bias, the queries are the last of the keys, in causal order.
        """
        queries = query_HGQD.shape[-2]
        keys = key_HKD.shape[-2]
        step = max(1, SCORES_AT_ONCE // (query_HGQD.shape[:-2].numel() * keys))
        outputs = []
        for start in range(0, queries, step):
            rows = slice(start, start + step)
            seen = slice(keys - queries + rows.stop if bias_QK is None else keys)
            inputs = (
                query_HGQD[..., rows, :],
                key_HKD[..., seen, :],
                value_HKD[..., seen, :],
                None if bias_QK is None else bias_QK[..., rows, :],
            )
            if torch.is_grad_enabled():
                outputs.append(checkpoint(self._attend_at_once, *inputs, use_reentrant=False))
            else:
                outputs.append(self._attend_at_once(*inputs))
        return torch.cat(outputs, dim=-2)

    def _attend_at_once(
        self, query_HGQD: torch.Tensor, key_HKD: torch.Tensor, value_HKD: torch.Tensor, bias_QK: torch.Tensor | None
    ) -> torch.Tensor:
        scores_HGQK = torch.einsum("...gqd,...kd->...gqk", query_HGQD, key_HKD).float() * self.scale
        heads, group, queries, keys = scores_HGQK.shape[-4:]
        if self.softcap is not None:
            scores_HGQK = (scores_HGQK / self.softcap).tanh() * self.softcap
        if bias_QK is None:
            bias_QK = scores_HGQK.new_full((queries, keys), -torch.inf).triu(keys - queries + 1)
        scores_HGQK = scores_HGQK + bias_QK
        if self.sinks_A is not None:
            sinks_HGQ1 = self.sinks_A.float().view(heads, group, 1, 1).expand(*scores_HGQK.shape[:-1], 1)
            scores_HGQK = torch.cat([scores_HGQK, sinks_HGQ1], dim=-1)
        weights_HGQK = scores_HGQK.softmax(-1)[..., :keys].to(value_HKD.dtype)
        return torch.einsum("...gqk,...kd->...gqd", weights_HGQK, value_HKD)
