"""LoRA layers with fewer passes over memory than PEFT's, which scales and adds each layer's output apart.

- On CUDA the factors multiply in the model's precision, as in vLLM, and their weights and gradients stay in float32.
  PEFT converts each input and output to float32, and autocast, the usual cure, would also round the logits.
- On a CPU in float32, the thin products go through oneDNN, at twice MKL's speed, and add to the wide ones in place.
"""

from typing import Any

import torch
from peft.tuners import lora

from rolltap.gateway.engines.embedded.linear import Float32Linear, float32_product

FAST_LORA_DEVICES = ("cuda",)  # in bfloat16. Many CPUs have no instructions for it
CPU_LORA_WIDTH = 256  # on narrower layers, oneDNN takes longer to compile for each new shape than it saves


class FastLora(lora.Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_plain = not (self.lora_variant or any(self.lora_bias.values()))
        if not is_plain or self.disable_adapters or self.merged or args or kwargs:
            return super().forward(x, *args, **kwargs)
        input_NI = x.reshape(-1, x.shape[-1])
        output_NO = self._adapted(input_NI, [name for name in self.active_adapters if name in self.lora_A])
        return output_NO.view(*x.shape[:-1], output_NO.shape[-1])

    def _adapted(self, input_NI: torch.Tensor, names: list[str]) -> torch.Tensor:
        output_NO: torch.Tensor = self.base_layer(input_NI)
        for name in names:
            down_RI = self.lora_A[name].get_parameter("weight").to(input_NI.dtype)
            up_OR = self.lora_B[name].get_parameter("weight").to(input_NI.dtype)
            low_NR = self.lora_dropout[name](input_NI) @ down_RI.T
            output_NO = torch.addmm(output_NO, low_NR * self.scaling[name], up_OR.T)
        return output_NO


class CpuLora(FastLora):
    def _adapted(self, input_NI: torch.Tensor, names: list[str]) -> torch.Tensor:
        base: Any = self.get_base_layer()
        if len(names) != 1 or base.weight.requires_grad or isinstance(self.lora_dropout[names[0]], torch.nn.Dropout):
            return super()._adapted(input_NI, names)
        name = names[0]
        down_RI = self.lora_A[name].get_parameter("weight")
        up_OR = self.lora_B[name].get_parameter("weight") * self.scaling[name]
        output_NO: torch.Tensor = _Adapted.apply(input_NI, base.weight, down_RI, up_OR)  # type: ignore[no-untyped-call]
        return output_NO if base.bias is None else output_NO + base.bias


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input_NI: torch.Tensor, frozen_OI: torch.Tensor, down_RI: torch.Tensor, up_OR: torch.Tensor
    ) -> torch.Tensor:
        low_NR = float32_product(input_NI, down_RI)
        ctx.save_for_backward(input_NI, frozen_OI, down_RI, up_OR, low_NR)
        return float32_product(input_NI, frozen_OI).addmm_(low_NR, up_OR.T)

    @staticmethod
    def backward(ctx: Any, gradient_NO: torch.Tensor) -> tuple[torch.Tensor | None, None, torch.Tensor, torch.Tensor]:
        input_NI, frozen_OI, down_RI, up_OR, low_NR = ctx.saved_tensors
        gradient_NO = gradient_NO.contiguous()
        gradient_NR = float32_product(gradient_NO, up_OR.T)
        gradient_NI = None
        if ctx.needs_input_grad[0]:
            gradient_NI = float32_product(gradient_NO, frozen_OI.T).addmm_(gradient_NR, down_RI)
        gradient_RI = float32_product(gradient_NR.T, input_NI.T)
        gradient_OR = float32_product(low_NR.T, gradient_NO.T).T
        return gradient_NI, None, gradient_RI, gradient_OR


def _suits_onednn(layer: torch.nn.Module) -> bool:
    return type(layer) is Float32Linear and layer.in_features >= CPU_LORA_WIDTH


def use_fast_lora(policy: Any) -> None:
    for module in policy.modules():
        if type(module) is not lora.Linear:
            continue
        if policy.dtype == torch.bfloat16 and policy.device.type in FAST_LORA_DEVICES:
            module.__class__ = FastLora
        elif policy.dtype == torch.float32 and _suits_onednn(module.get_base_layer()):
            module.__class__ = CpuLora
