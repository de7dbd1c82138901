"""The KL term's reference: the weights that the run started from. It borrows the policy, so it is no second model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch


class Reference:
    def __init__(self, policy: Any, adapter: Path | None) -> None:
        """`adapter` is the one that the run started from. With none, the reference is the base model."""
        self._policy = policy
        self._weights = peft.load_peft_weights(str(adapter), device="cpu") if adapter else None

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Make the policy compute as the reference does, and then put it back."""
        if self._weights is None:
            with self._policy.disable_adapter():
                yield
            return
        trained = [(weight, weight.detach().clone()) for weight in self._policy.parameters() if weight.requires_grad]
        try:
            peft.set_peft_model_state_dict(self._policy, dict(self._weights))
            yield
        finally:
            with torch.no_grad():
                for weight, value in trained:
                    weight.copy_(value)
