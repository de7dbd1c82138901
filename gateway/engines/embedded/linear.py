"""Compute frozen linear layers in float32, where that is faster or more exact than what PyTorch would do.

- On x86 they go through oneDNN. PyTorch's choice, MKL, leaves the wide vector units of AMD processors unused, and
  without bfloat16 instructions its bfloat16 kernels are slower still. The operator is private, and earns its place:
  on one thread of an AMD EPYC with AVX-512 (torch 2.13), SmolLM2-135M's linear layers take 736 ms of CPU in place of
  1,552 for a pass of 512 tokens, 78 in place of 129 for a step of 16 replies, and 50 in place of 55 for a step of one.
  Where torch lacks it, the plain product is used.
- Logits always stay in float32. Near 20, bfloat16 has steps of 1/8, and the sampler and trainer would round apart.
"""

import platform
from typing import Any

import torch

ROWS_AT_ONCE = 8192  # of a bfloat16 weight that exist in float32 at one time

_ONEDNN = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def _on_tensor_cores(weight: torch.Tensor) -> bool:
    """Whether the device multiplies bfloat16 into float32 itself. Its float32 units are many times slower."""
    return weight.is_cuda and weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device)[0] >= 8


def float32_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Compute x @ weight.T in float32."""
    if _on_tensor_cores(weight) and x.numel():
        rows = x.flatten(0, -2).to(weight.dtype)
        return torch.mm(rows, weight.T, out_dtype=torch.float32).view(*x.shape[:-1], -1)
    if weight.dtype != torch.float32:
        return torch.cat([float32_product(x, rows.float()) for rows in weight.split(ROWS_AT_ONCE)], dim=-1)
    if not (_ONEDNN and x.is_cpu and x.numel()):
        return x.float() @ weight.T
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x.float(), weight, None, "none", [], "")
    return output


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.weight = weight
        return float32_product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        if ctx.weight.dtype == torch.float32 or _on_tensor_cores(ctx.weight):
            return float32_product(gradient, ctx.weight.T), None
        parts = zip(gradient.split(ROWS_AT_ONCE, dim=-1), ctx.weight.split(ROWS_AT_ONCE), strict=True)
        return torch.stack([float32_product(part, rows.float().T) for part, rows in parts]).sum(0), None


class Float32Head(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.weight.requires_grad:
            return super().forward(input)
        product = _Frozen.apply if input.requires_grad else float32_product
        output: torch.Tensor = product(input, self.weight)
        return output if self.bias is None else output + self.bias


class Float32Linear(Float32Head):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input).to(input.dtype)


def replace_linears(model: Any) -> None:
    """Make the output head compute in float32, and the other linear layers too where oneDNN is faster."""
    on_x86 = _ONEDNN and model.device.type == "cpu"
    everywhere = on_x86 and (model.dtype == torch.float32 or not torch.cpu._is_avx512_bf16_supported())
    for module in model.modules():
        if type(module) is torch.nn.Linear and module is model.get_output_embeddings():
            module.__class__ = Float32Head
        elif type(module) is torch.nn.Linear and everywhere:
            module.__class__ = Float32Linear
