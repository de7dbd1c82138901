"""The gated delta rule (arXiv 2412.06464): the recurrence of Qwen3.5's linear-attention layers.

Each head has a state S. A token decays it, corrects what it holds for the token's key, and reads it:
S *= exp(log_decay); S += key ⊗ beta (value - key S); output = query S.

flash-linear-attention computes this on CUDA, and plain PyTorch elsewhere. Neither library's other choice would do:
transformers' own loop has a quadratic backward pass, and TRL's tree kernel cannot start from a given state.

Shapes: N is tokens, R runs of tokens, H heads, K and V the widths of a key and a value, C chunks, L a chunk's tokens.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.checkpoint import checkpoint

from rolltap.core.errors import describe
from rolltap.core.terminal import warn

CHUNK = 64  # tokens that advance the state together
PIECE = 512  # tokens whose intermediate values exist at one time
KERNEL_DEVICES = ("cuda",)
KERNEL_TOLERANCE = 0.05  # relative. Rounding to bfloat16 is ten times less


class Inputs(NamedTuple):
    query_NHK: torch.Tensor  # queries and keys are not normalised, and several heads of values may share one
    key_NHK: torch.Tensor
    value_NHV: torch.Tensor
    log_decay_NH: torch.Tensor
    beta_NH: torch.Tensor

    def split(self, sizes: int | Sequence[int]) -> list["Inputs"]:
        return [Inputs(*parts) for parts in zip(*(field.split(sizes) for field in self), strict=True)]


class Rule(Protocol):
    """Both methods return each token's output, and each run's last state in float32."""

    def scan(self, inputs: Inputs, lengths: Sequence[int], state_RHKV: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Advance runs of these lengths, which lie end to end."""

    def step(self, inputs: Inputs, state_RHKV: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Advance each run by one token. It need have no gradient."""


class TorchRule:
    """Time and memory are linear in the tokens, forward and backward."""

    def scan(self, inputs: Inputs, lengths: Sequence[int], state_RHKV: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = []
        last_states = []
        for run, state_HKV in zip(inputs.split(lengths), state_RHKV.unbind(), strict=True):
            for piece in run.split(PIECE):
                # Its intermediate values would outweigh all the other activations of the layer.
                output_NHV, state_HKV = checkpoint(
                    _scan_piece, state_HKV, *piece, use_reentrant=False, preserve_rng_state=False
                )
                outputs.append(output_NHV)
            last_states.append(state_HKV)
        return torch.cat(outputs), torch.stack(last_states)

    def step(self, inputs: Inputs, state_RHKV: torch.Tensor) -> tuple[torch.Tensor, ...]:
        query_RHK, key_RHK, value_RHV, log_decay_RH, beta_RH = _in_float32(inputs)
        state_RHKV = state_RHKV * log_decay_RH.exp()[..., None, None]
        change_RH1V = beta_RH[..., None, None] * (value_RHV[:, :, None] - key_RHK[:, :, None] @ state_RHKV)
        state_RHKV.addcmul_(key_RHK[..., None], change_RH1V)
        output_RH1V = query_RHK[:, :, None] @ state_RHKV
        return output_RH1V[:, :, 0].to(inputs.value_NHV.dtype), state_RHKV


def _in_float32(inputs: Inputs) -> Inputs:
    """Also normalise the queries and keys, and give each head of values its own."""
    query_NHK, key_NHK, value_NHV, log_decay_NH, beta_NH = (field.float() for field in inputs)
    sharers = value_NHV.shape[1] // key_NHK.shape[1]

    def unit(x_NHK: torch.Tensor) -> torch.Tensor:
        x_NHK = x_NHK * (x_NHK.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x_NHK.repeat_interleave(sharers, dim=1)

    return Inputs(unit(query_NHK) * key_NHK.shape[-1] ** -0.5, unit(key_NHK), value_NHV, log_decay_NH, beta_NH)


def _scan_piece(state_HKV: torch.Tensor, *fields: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = Inputs(*fields)
    tokens = len(inputs.beta_NH)
    size = min(tokens, CHUNK)

    def chunked(field: torch.Tensor) -> torch.Tensor:
        padding = field.new_zeros(-tokens % size, *field.shape[1:])  # no decay and no beta, so the state stays
        return torch.cat([field, padding]).reshape(-1, size, *field.shape[1:]).transpose(1, 2).contiguous()

    query_CHLK, key_CHLK, value_CHLV, log_decay_CHL, beta_CHL = map(chunked, _in_float32(inputs))
    so_far_CHL1 = log_decay_CHL.cumsum(-1)[..., None]
    is_later_LL = torch.ones(size, size, dtype=torch.bool, device=state_HKV.device).triu(1)
    between_CHLL = (so_far_CHL1 - so_far_CHL1.mT).masked_fill(is_later_LL, -torch.inf).exp()
    # A token's change depends on the earlier changes in its chunk, so together they solve a triangular system.
    coupling_CHLL = beta_CHL[..., None] * between_CHLL * (key_CHLK @ key_CHLK.mT)
    solution_CHLL = torch.linalg.solve_triangular(coupling_CHLL, beta_CHL.diag_embed(), upper=False, unitriangular=True)
    from_start_CHL1 = so_far_CHL1.exp()
    to_end_CHL1 = (so_far_CHL1[:, :, -1:] - so_far_CHL1).exp()

    # Iteration unbinds a tensor once. With an index, each chunk's gradient would be as large as all the chunks.
    chunks = zip(
        solution_CHLL @ value_CHLV,
        solution_CHLL @ (key_CHLK * from_start_CHL1),
        (key_CHLK * to_end_CHL1).mT,
        from_start_CHL1[:, :, -1:],
        strict=True,
    )
    starts = []
    changes = []
    for written_HLV, erased_HLK, key_HKL, decay_H11 in chunks:
        starts.append(state_HKV)
        changes.append(written_HLV - erased_HLK @ state_HKV)
        state_HKV = decay_H11 * state_HKV + key_HKL @ changes[-1]
    output_CHLV = (query_CHLK * from_start_CHL1) @ torch.stack(starts)
    output_CHLV = output_CHLV + (between_CHLL * (query_CHLK @ key_CHLK.mT)) @ torch.stack(changes)
    return output_CHLV.transpose(1, 2).flatten(0, 1)[:tokens].to(inputs.value_NHV.dtype), state_HKV


class KernelRule:
    """flash-linear-attention's Triton kernels."""

    def __init__(self) -> None:
        from fla.ops import gated_delta_rule  # type: ignore[import-not-found, import-untyped, unused-ignore]

        self._kernels = gated_delta_rule

    def scan(self, inputs: Inputs, lengths: Sequence[int], state_RHKV: torch.Tensor) -> tuple[torch.Tensor, ...]:
        bounds = torch.tensor([0, *accumulate(lengths)])
        output_1NHV, state_RHKV = _call_kernel(
            self._kernels.chunk_gated_delta_rule,
            Inputs(*(field[None] for field in inputs)),
            state_RHKV,
            cu_seqlens=bounds.to(state_RHKV.device, non_blocking=True),
            cu_seqlens_cpu=bounds,
        )
        return output_1NHV[0], state_RHKV

    def step(self, inputs: Inputs, state_RHKV: torch.Tensor) -> tuple[torch.Tensor, ...]:
        one_token_each = Inputs(*(field[:, None] for field in inputs))
        kernel = self._kernels.fused_recurrent_gated_delta_rule
        output_R1HV, state_RHKV = _call_kernel(kernel, one_token_each, state_RHKV)
        return output_R1HV[:, 0], state_RHKV


def _call_kernel(kernel: Any, batched: Inputs, state_RHKV: torch.Tensor, **options: torch.Tensor) -> Any:
    """Call one of the library's kernels. `batched` has the batch dimension that they expect before the tokens."""
    query, key, value, log_decay, beta = batched
    return kernel(
        query,
        key,
        value,
        g=log_decay,
        beta=beta,
        initial_state=state_RHKV,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **options,
    )


class Heads(NamedTuple):
    keys: int
    values: int
    key_width: int
    value_width: int


@cache
def choose_rule(heads: Heads, device: torch.device, dtype: torch.dtype, backward: bool) -> Rule:
    """Take the kernels if they run here and agree with PyTorch. Some pairs of card and Triton release do not."""
    if device.type not in KERNEL_DEVICES or dtype == torch.float32:  # the kernels would round float32 to TF32
        return TorchRule()
    try:
        kernels = KernelRule()
        check_rule(kernels, heads, device, dtype, backward)
    except ImportError as error:
        warn(f"linear attention runs in plain PyTorch, which is slow: {error}. Install it: pip install fla-core")
    except Exception as error:
        warn(f"linear attention runs in plain PyTorch, which is slow. fla-core failed: {describe(error)[:400]}")
    else:
        return kernels
    return TorchRule()


def check_rule(rule: Rule, heads: Heads, device: torch.device, dtype: torch.dtype, backward: bool) -> None:
    """Raise unless the rule gives `TorchRule`'s results on random inputs."""
    lengths = [CHUNK + 9, 1, 30]
    tokens = sum(lengths)

    def results(rule: Rule) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).to(device)

        inputs = Inputs(
            query_NHK=normal(tokens, heads.keys, heads.key_width).to(dtype),
            key_NHK=normal(tokens, heads.keys, heads.key_width).to(dtype),
            value_NHV=normal(tokens, heads.values, heads.value_width).to(dtype),
            log_decay_NH=-normal(tokens, heads.values).abs() / 30,
            beta_NH=normal(tokens, heads.values).sigmoid().to(dtype),
        )
        state_RHKV = normal(len(lengths), heads.values, heads.key_width, heads.value_width)
        with torch.no_grad():
            stepped = rule.step(inputs.split(len(lengths))[0], state_RHKV)
        leaves = [leaf.requires_grad_(backward) for leaf in (*inputs, state_RHKV)]
        with torch.enable_grad():
            scanned = rule.scan(inputs, lengths, state_RHKV)
        upstream = [normal(*output.shape).to(output.dtype) for output in scanned]
        gradients = torch.autograd.grad(scanned, leaves, upstream) if backward else ()
        return [result.detach().float() for result in (*stepped, *scanned, *gradients)]

    for actual, expected in zip(results(rule), results(TorchRule()), strict=True):
        error = float((actual - expected).norm() / expected.norm())
        if not error < KERNEL_TOLERANCE:  # NaN fails too
            raise ArithmeticError(f"its results are {error:.0%} from PyTorch's")
