"""What sort of sentence this is, and what time and whose affairs a question is about.

Linear heads read the default embedder's inner layers, which keep the tense and the person that its last one drops.
`benchmarks/memory/fit_heads.py` makes them.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from rolltap.memory.models.encoder import Encoder, mean
from rolltap.memory.store.namespace import Vector

HEADS = Path(__file__).with_name("heads.safetensors")
LABELS = {
    "kind": ("fact", "preference", "claim", "none"),
    "view": ("present", "past", "change"),
    "change": ("no", "yes"),  # whether a statement reports one
    "about": ("own", "world"),  # whether a question asks for general knowledge
}

_LAYERS = (1, 3, 5)


def features(encoder: Encoder, texts: Sequence[str]) -> tuple[Vector, Vector]:
    """With the embeddings, which the same pass gives."""

    def pool(layers: Sequence[torch.Tensor], mask: torch.Tensor) -> torch.Tensor:
        peaks = [layers[at].masked_fill(~mask[..., None], -1e4).amax(1) for at in _LAYERS]
        return torch.cat([encoder.embedding(layers, mask), *(mean(layers[at], mask) for at in _LAYERS), *peaks], 1)

    rows = encoder.network.pooled(texts, pool)
    return rows, rows[:, : encoder.width]


class Heads:
    def __init__(self) -> None:
        self._weights = load_file(HEADS)

    def chances(self, head: str, row: Vector) -> dict[str, float]:
        logits = np.einsum("ij,j->i", self._weights[f"{head}.weight"], row) + self._weights[f"{head}.bias"]
        odds = np.exp(logits - logits.max())
        return dict(zip(LABELS[head], (odds / odds.sum()).tolist(), strict=True))
