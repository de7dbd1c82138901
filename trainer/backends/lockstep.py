"""Shard a model with FSDP2, and keep the ranks' passes through it in step.

Each pass gathers every layer's weights from all ranks, so all must run the same sequence of forward and backward
passes. Their prefix trees differ, in the number of passes and in how those nest. So the ranks vote before each pass,
and one that has no use for it runs an idle pass of two tokens, whose gradient is zero. No prefix is computed twice.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from rolltap.trainer.backends.ranks import Ranks
from rolltap.trainer.packing.logits import decoder_of
from rolltap.trainer.packing.runner import Inputs, PassRunner

Move = Literal["forward", "backward", "finish"]


class _Root(torch.nn.Module):
    """FSDP's root, which holds the weights outside the layers: the embeddings, the last norm and the output layer.

    Its forward pass ends before the logits. Those are computed outside it, in any number of chunks, with no collective.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Any) -> Any:
        return decoder_of(self.model)(**inputs)


class Lockstep(PassRunner):
    def __init__(self, model: Any, ranks: Ranks, compute_dtype: torch.dtype | None) -> None:
        """Shard the model in place, which moves it to the ranks' devices. `compute_dtype` None: each weight's own."""
        super().__init__(model)
        self.ranks = ranks
        self._root = _shard(model, ranks, compute_dtype)
        self._idle_inputs: Callable[[], Inputs] = dict
        self._idle_passes: list[torch.Tensor] = []  # the hidden states of those that have not run backward
        # FSDP notes at the first pass which weights are trained, and a pass of the KL reference freezes them all.
        with torch.no_grad():
            self._root(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
        self._root.reshard()

    @contextmanager
    def running(self, idle_inputs: Callable[[], Inputs]) -> Iterator[None]:
        self._idle_inputs = idle_inputs
        self._root.unshard()
        yield
        self._idle_until("finish")
        self._idle_passes.clear()
        self._root.reshard()

    def forward(self, inputs: Inputs) -> Any:
        self._idle_until("forward")
        return self._root(**inputs)

    def backward(self, outputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]) -> None:
        if not torch.is_grad_enabled():
            return
        self._idle_until("backward")
        # A layer gathers its weights when its output gets a gradient, so the last layer needs one too.
        hidden_gradient = torch.zeros_like(outputs[0]) if gradients[0] is None else gradients[0]
        super().backward(outputs, [hidden_gradient, *gradients[1:]])

    def _idle_until(self, wanted: Move) -> None:
        """Join in the other ranks' passes, until the vote is for the one that this rank wants."""
        while (move := self._vote(wanted)) != wanted:
            if move == "backward":
                hidden_1TH = self._idle_passes.pop()
                hidden_1TH.backward(torch.zeros_like(hidden_1TH))
            else:
                hidden_1TH = self._root(**self._idle_inputs()).last_hidden_state
                if hidden_1TH.requires_grad:
                    self._idle_passes.append(hidden_1TH)

    def _vote(self, wanted: Move) -> Move:
        """Agree on the next move. Backward comes first, since it frees memory, if every rank has a pass for it.

        Every rank has as many passes open as the others, idle or not. So one that cannot go backward wants forward.
        """
        cannot_go_backward = wanted != "backward" and not self._idle_passes
        ballot = torch.tensor([wanted == "forward", wanted == "backward", cannot_go_backward], dtype=torch.long)
        forward, backward, unable = self.ranks.add_up(ballot).tolist()
        if backward and not unable:
            return "backward"
        return "forward" if forward else "finish"


def _shard(model: Any, ranks: Ranks, compute_dtype: torch.dtype | None) -> Any:
    precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    root: Any = _Root(model)
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for module in [*layers, root]:
        sharded: Any = fully_shard(
            module, mesh=ranks.mesh, mp_policy=precision, reshard_after_forward=module is not root
        )
        # The loss has one denominator for the whole batch, so the ranks' gradients are added, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    root.set_reshard_after_backward(False, recurse=False)
    root.set_reduce_scatter_unused_params(True)  # an idle pass gives the output layer no gradient
    return root
