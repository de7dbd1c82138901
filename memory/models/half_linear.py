"""Linear layers with float16 weights and float32 sums. On short texts the time goes on reading the weights from RAM."""

import torch


class HalfLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.detach()
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)
        return outputs


def halve_linear_layers(model: torch.nn.Module) -> None:
    """Replace a model's linear layers, for inference, if this CPU has the kernels."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, HalfLinear(module))
