"""The default judge: an entailment model, with a small adapter that `benchmarks/memory/fit_judge.py` makes.

The model alone takes "my son lives in Leeds" to contradict "my daughter lives in York".
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rolltap.memory.models.encoder import Network, mean
from rolltap.memory.models.half_linear import halve_linear_layers

MODEL = "cross-encoder/nli-deberta-v3-base"
ADAPTER = Path(__file__).with_name("judge.safetensors")
RELATIONS = ("replaces", "same", "apart")  # of a later statement to an earlier one: the head's outputs


def features(layers: Sequence[torch.Tensor], mask: torch.Tensor) -> torch.Tensor:
    return torch.cat([layers[-1][:, 0], mean(layers[-1], mask)], 1)


class EntailmentJudge:
    def __init__(self) -> None:
        self._network = Network(MODEL)
        weights = {name: part.float() for name, part in load_file(ADAPTER).items()}
        self._head = weights["head.weight"], weights["head.bias"]
        for name, weight in self._network.layers.named_parameters():
            if f"{name}.up" in weights:
                weight.data = weight.data + weights[f"{name}.up"] @ weights[f"{name}.down"]
        _project_positions_once(self._network.layers.encoder)
        halve_linear_layers(self._network.layers)

    def replaces(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        rows = torch.from_numpy(self._network.pooled(pairs, features))
        probabilities = torch.nn.functional.linear(rows, *self._head).softmax(1)
        return probabilities[:, RELATIONS.index("replaces")].tolist()


@torch.no_grad()
def _project_positions_once(encoder: Any) -> None:
    """DeBERTa projects the same 512 relative positions in every pass, which costs more than two short pairs do."""
    positions = encoder.get_rel_embedding()[None]
    for layer in encoder.layer:
        attention = layer.attention.self
        attention.share_att_key = False
        attention.pos_key_proj = _constant(attention.key_proj(positions))
        attention.pos_query_proj = _constant(attention.query_proj(positions))


def _constant(value: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda _: value
