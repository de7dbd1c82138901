"""How passes reach the decoder. A lone process just runs them, and the ranks of a sharded model take turns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from rolltap.trainer.packing.logits import decoder_of

Inputs = dict[str, Any]
"""The decoder's arguments for one pass."""


class PassRunner:
    def __init__(self, model: Any) -> None:
        self._decoder = decoder_of(model)

    @contextmanager
    def running(self, idle_inputs: Callable[[], Inputs]) -> Iterator[None]:
        """Enclose all of a batch's passes. `idle_inputs` makes a tiny pass, for a rank that waits for others."""
        yield

    def forward(self, inputs: Inputs) -> Any:
        return self._decoder(**inputs)

    def backward(self, outputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]) -> None:
        """Run a pass backward. The first output is its hidden states. One that no loss reached has no gradient."""
        reached = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
        if reached:
            torch.autograd.backward([output for output, _ in reached], [gradient for _, gradient in reached])
