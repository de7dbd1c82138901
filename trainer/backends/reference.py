"""The KL term's reference: the weights that the run started from. It borrows the policy, so it is no second model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch

from rolltap.gateway.engines.embedded.models import load_text_model
from rolltap.gateway.settings import ModelSettings
from rolltap.trainer.backends.shards import local, sharded_like


class Reference:
    def __init__(self, policy: Any, start: ModelSettings) -> None:
        """Keep in the CPU's memory what `start` had in place of the trained weights, or this rank's shards of that."""
        self._policy = policy
        self._trained = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        self._weights: dict[str, torch.Tensor] | None = None  # None: the base model, which is under the adapter
        if not isinstance(policy, peft.PeftModel):
            model = load_text_model(start.name, torch.float32)
            self._weights = {
                name: local(sharded_like(model.get_parameter(name).detach(), weight)).cpu()
                for name, weight in self._trained.items()
            }
        elif start.adapter:
            any_weight = next(iter(self._trained.values()))
            saved = peft.load_peft_weights(str(start.adapter), device="cpu")
            with self._restoring():  # only PEFT knows which weight a saved name stands for
                peft.set_peft_model_state_dict(policy, {name: sharded_like(saved[name], any_weight) for name in saved})
                self._weights = self._copy()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Make the policy compute as the reference does, and then put it back."""
        if self._weights is None:
            with self._policy.disable_adapter():
                yield
            return
        with self._restoring():
            self._load(self._weights)
            yield

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        trained = self._copy()
        try:
            yield
        finally:
            self._load(trained)

    def _copy(self) -> dict[str, torch.Tensor]:
        return {name: local(weight).to("cpu", copy=True) for name, weight in self._trained.items()}

    def _load(self, values: dict[str, torch.Tensor]) -> None:
        for name, weight in self._trained.items():
            local(weight).copy_(values[name])
