"""Draw tokens in one call, where no row is greedy or has a nucleus."""

from collections.abc import Sequence
from ctypes import c_double, c_float, c_long, c_void_p

import torch

from rolltap.gateway.engines.embedded.cpu.library import ALIGNMENT, address, kernels

VOCABULARIES = range(1024, 1 << 19, ALIGNMENT)  # a smaller one gains nothing, and a larger one would fill the stack


def can_draw(logits_BV: torch.Tensor) -> bool:
    fits = logits_BV.is_cpu and logits_BV.dtype == torch.float32 and logits_BV.shape[1] in VOCABULARIES
    return fits and kernels() is not None


def draw(
    logits_BV: torch.Tensor, temperatures: Sequence[float], uniforms: Sequence[float]
) -> tuple[list[int], list[float]]:
    library = kernels()
    assert library
    logits_BV = logits_BV.contiguous()
    rows, size = logits_BV.shape
    ids = (c_long * rows)()
    logprobs = (c_float * rows)()
    library.draw(
        c_void_p(address(logits_BV)),
        c_long(rows),
        c_long(size),
        (c_float * rows)(*temperatures),
        (c_double * rows)(*uniforms),
        ids,
        logprobs,
        torch.get_num_threads(),
    )
    return list(ids), list(logprobs)
