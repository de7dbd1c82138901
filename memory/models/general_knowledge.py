"""Tell a question of general knowledge from one about the user's own life or work.

A linear head reads the default embedder's inner layers, which keep the grammar that its last one drops.
`benchmarks/memory/fit_general_knowledge.py` makes it.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from rolltap.memory.models.encoder import Encoder, mean
from rolltap.memory.store.namespace import Vector

HEAD = Path(__file__).with_suffix(".safetensors")

_LAYERS = (1, 3, 5)


def features(encoder: Encoder, texts: Sequence[str]) -> Vector:
    """Give a row for each text. It starts with the text's embedding, which the same pass gives."""

    def pool(layers: Sequence[torch.Tensor], mask: torch.Tensor) -> torch.Tensor:
        means = [mean(layers[at], mask) for at in _LAYERS]
        peaks = [layers[at].masked_fill(~mask[..., None], -1e4).amax(1) for at in _LAYERS]
        return torch.cat([encoder.embedding(layers, mask), *means, *peaks], 1)

    return encoder.network.pooled(texts, pool)


class GeneralKnowledge:
    def __init__(self) -> None:
        self._head = load_file(HEAD)

    def probability(self, row: Vector) -> float:
        logit = np.einsum("j,j->", self._head["weight"], row) + self._head["bias"][0]
        return float(1 / (1 + np.exp(-logit)))
