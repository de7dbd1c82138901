"""Run frozen float32 linear layers through oneDNN on x86.

PyTorch sends them to MKL, which leaves the wide vector units of AMD processors unused.
"""

import platform
from typing import Any

import torch


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.weight = weight
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _linear(gradient, ctx.weight.T, None), None, None


class OneDnnLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not input.numel() or input.dtype != torch.float32 or self.weight.requires_grad:
            return super().forward(input)
        if not input.requires_grad:
            return _linear(input, self.weight, self.bias)
        output: torch.Tensor = _FrozenLinear.apply(input, self.weight, self.bias)
        return output


def use_onednn(model: Any) -> None:
    """Does nothing where it does not apply."""
    available = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    if available and platform.machine() == "x86_64" and (model.device.type, model.dtype) == ("cpu", torch.float32):
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = OneDnnLinear
