"""The default judge: an entailment model, with a small adapter that `benchmarks/memory/fit_judge.py` makes.

The model alone takes "my son lives in Leeds" to contradict "my daughter lives in York".
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file

from rolltap.memory.models.encoder import Network, mean
from rolltap.memory.types import Relation

MODEL = "cross-encoder/nli-deberta-v3-base"
ADAPTER = Path(__file__).with_name("judge.safetensors")
RELATIONS: tuple[Relation, ...] = ("replaces", "same", "apart")  # the head's first outputs. Then: corrects, accepts


def features(layers: Sequence[torch.Tensor], mask: torch.Tensor) -> torch.Tensor:
    return torch.cat([layers[-1][:, 0], mean(layers[-1], mask)], 1)


class EntailmentJudge:
    def __init__(self) -> None:
        self._network, weights = Network(MODEL), {name: part.float() for name, part in load_file(ADAPTER).items()}
        self._head = weights["head.weight"], weights["head.bias"]
        for name, weight in self._network.layers.named_parameters():
            if f"{name}.up" in weights:
                weight.data = weight.data + weights[f"{name}.up"] @ weights[f"{name}.down"]

    def relate(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[Relation, float]]:
        chances = self._logits(pairs)[:, :3].softmax(1)
        return [(RELATIONS[int(row.argmax())], float(row.max())) for row in chances]

    def corrects(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        return [bool(row[3] > row[4]) for row in self._logits(pairs)]

    def _logits(self, pairs: Sequence[tuple[str, str]]) -> torch.Tensor:
        if not pairs:
            return torch.zeros(0, 5)
        return torch.nn.functional.linear(torch.from_numpy(self._network.pooled(pairs, features)), *self._head)
