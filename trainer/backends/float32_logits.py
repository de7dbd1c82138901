"""Logits in float32 from a bfloat16 output layer that may be trained. The sampler's are in float32 too."""

from typing import Any

import torch


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_CH: torch.Tensor, weight_VH: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden_CH, weight_VH)
        if weight_VH.is_cuda and torch.cuda.get_device_capability()[0] >= 8:
            return torch.mm(hidden_CH, weight_VH.T, out_dtype=torch.float32)
        return hidden_CH.float() @ weight_VH.float().T

    @staticmethod
    def backward(ctx: Any, gradient_CV: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        hidden_CH, weight_VH = ctx.saved_tensors
        gradient_CV = gradient_CV.to(weight_VH.dtype)
        weight_gradient_VH = gradient_CV.T @ hidden_CH if ctx.needs_input_grad[1] else None
        return gradient_CV @ weight_VH, weight_gradient_VH


class _OutputLayer(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        hidden_CH = input.flatten(0, -2).to(self.weight.dtype)
        logits_CV: torch.Tensor = _Product.apply(hidden_CH, self.weight)  # type: ignore[no-untyped-call]
        logits = logits_CV.view(*input.shape[:-1], -1)
        return logits if self.bias is None else logits + self.bias


def use_float32_logits(model: Any) -> None:
    output = model.get_output_embeddings()
    if type(output) is torch.nn.Linear:
        output.__class__ = _OutputLayer
