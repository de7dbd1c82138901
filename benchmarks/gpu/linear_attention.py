"""Compile the kernels of Qwen3.5's linear attention, and report whether rolltap takes them on this machine.

Triton keeps what it compiles, so the later parts start sooner.
"""

import io
import sys
from contextlib import redirect_stderr

import torch
from runner import add_row

from rolltap.gateway.engines.embedded.delta_rule import Heads, KernelRule, choose_rule
from shapes import QWEN3_5_4B

TABLE = "Linear attention"
KERNELS = "fla-core"


def main(device: str) -> None:
    heads = Heads(
        keys=QWEN3_5_4B["linear_num_key_heads"],
        values=QWEN3_5_4B["linear_num_value_heads"],
        key_width=QWEN3_5_4B["linear_key_head_dim"],
        value_width=QWEN3_5_4B["linear_value_head_dim"],
    )
    for use, backward in (("sampling", False), ("update", True)):
        with redirect_stderr(io.StringIO()) as warnings:
            rule = choose_rule(heads, torch.device(device), torch.bfloat16, backward)
        runs_in = KERNELS if isinstance(rule, KernelRule) else "PyTorch"
        add_row(TABLE, {"for": use, "runs in": runs_in, "note": " ".join(warnings.getvalue().split())[-600:]})


if __name__ == "__main__":
    main(sys.argv[1])
