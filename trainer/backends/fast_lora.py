"""Multiply LoRA's factors in the model's precision, as vLLM does. Their weights and gradients stay in float32.

PEFT converts each layer's input and output to float32, and scales and adds in separate passes over them. A GPU is
bound by that memory traffic, and autocast, the usual cure, would also round the logits.
"""

from typing import Any

import torch
from peft.tuners import lora

FAST_LORA_DEVICES = ("cuda",)  # many CPUs have no bfloat16 instructions


class FastLora(lora.Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_plain = not (self.lora_variant or any(self.lora_bias.values()))
        if not is_plain or self.disable_adapters or self.merged or args or kwargs:
            return super().forward(x, *args, **kwargs)
        input_NI = x.reshape(-1, x.shape[-1])
        output_NO: torch.Tensor = self.base_layer(input_NI)
        for name in self.active_adapters:
            if name in self.lora_A:
                down_RI = self.lora_A[name].get_parameter("weight").to(x.dtype)
                up_OR = self.lora_B[name].get_parameter("weight").to(x.dtype)
                low_NR = self.lora_dropout[name](input_NI) @ down_RI.T
                output_NO = torch.addmm(output_NO, low_NR * self.scaling[name], up_OR.T)
        return output_NO.view(*x.shape[:-1], output_NO.shape[-1])


def use_fast_lora(policy: Any) -> None:
    if policy.device.type not in FAST_LORA_DEVICES or policy.dtype != torch.bfloat16:
        return
    for module in policy.modules():
        if type(module) is lora.Linear:
            module.__class__ = FastLora
