"""Run Qwen3.5's linear-attention layers over runs of tokens, each of which continues from a state of its own.

transformers' layer takes a row for one sequence. Here a row holds many, and a run may branch from another.
Shapes are those of `delta_rule`, and M is the convolution's channels, W its width less one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from rolltap.gateway.engines.embedded.delta_rule import Heads, Inputs, Rule, choose_rule


class States(NamedTuple):
    """All that one layer remembers at the end of each of R runs."""

    recent_RWM: torch.Tensor  # the convolution's last inputs
    state_RHKV: torch.Tensor

    def select(self, rows: torch.Tensor) -> "States":
        return States(*(field.index_select(0, rows) for field in self))


class Run(NamedTuple):
    tokens: int
    parent: int | None = None  # the earlier run that it continues. None: it continues from a given state


Recurrence = Callable[[Any, torch.Tensor], torch.Tensor]
"""Takes a layer and its input, and returns its output. The decoder takes one as `recurrence=`."""


def delta_layers(model: Any) -> list[Any]:
    return [layer.linear_attn for layer in model.get_decoder().layers if hasattr(layer, "linear_attn")]


def accept_recurrence(model: Any) -> None:
    """Make the decoder take `recurrence=`. Without that argument it works as before."""
    for layer in delta_layers(model):
        layer.forward = partial(_forward, layer)


def _forward(layer: Any, hidden_states: torch.Tensor, *, recurrence: Recurrence | None = None, **options: Any) -> Any:
    if recurrence is None:
        return type(layer).forward(layer, hidden_states, **options)
    return recurrence(layer, hidden_states[0])[None]


def rule_for(layer: Any, backward: bool) -> Rule:
    heads = Heads(layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    return choose_rule(heads, layer.conv1d.weight.device, layer.conv1d.weight.dtype, backward)


def empty_states(layer: Any, count: int) -> States:
    """Allocate states with no values. Those before a sequence's first token are zeros."""
    weight = layer.conv1d.weight
    return States(
        recent_RWM=weight.new_empty(count, layer.conv_kernel_size - 1, layer.conv_dim),
        state_RHKV=weight.new_empty(count, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32),
    )


class _Level(NamedTuple):
    """The runs at one depth of the tree. They advance in one call."""

    lengths: list[int]
    parent_R: torch.Tensor | None  # in the level before. None in the first


class Scan:
    """The plan of one forward pass over runs that lie end to end. Every layer follows it."""

    def __init__(self, runs: Sequence[Run], layer: Any, rule: Rule) -> None:
        self._rule = rule
        device = layer.conv1d.weight.device
        width = layer.conv_kernel_size - 1
        offsets = [0, *accumulate(run.tokens for run in runs)]
        levels: list[list[int]] = []
        depths: list[int] = []
        places: list[int] = []  # of each run in its level
        # For each run, the convolution's inputs before it and in it, as rows of the pass's and then the given ones.
        paths: list[np.ndarray] = []
        for at, run in enumerate(runs):
            depth = 0 if run.parent is None else depths[run.parent] + 1
            if depth == len(levels):
                levels.append([])
            depths.append(depth)
            places.append(len(levels[depth]))
            levels[depth].append(at)
            given_W = offsets[-1] + places[at] * width + np.arange(width)
            before_W = given_W if run.parent is None else paths[run.parent][-width:]
            paths.append(np.concatenate([before_W, np.arange(offsets[at], offsets[at + 1])]))

        self._levels = []
        for level in levels:
            parents = [places[parent] for parent in (runs[at].parent for at in level) if parent is not None]
            parent_R = torch.tensor(parents, device=device) if parents else None
            self._levels.append(_Level([runs[at].tokens for at in level], parent_R))
        by_level = [paths[at] for level in levels for at in level]
        windows = np.concatenate([np.lib.stride_tricks.sliding_window_view(path, width + 1) for path in by_level])
        self._taps = torch.from_numpy(windows.T.copy()).to(device)  # [tap, token]. The last tap is the token itself
        self._restore_N = self._taps[-1].argsort()
        self._recent_RW = torch.from_numpy(np.stack([path[-width:] for path in by_level])).to(device)

    def __call__(self, layer: Any, hidden_ND: torch.Tensor, given: States) -> tuple[torch.Tensor, States]:
        """Run a layer. `given` has a state for each run with no parent.

        Returns the output, and the states after the runs: those with no parent first, then their children, and so on.
        """
        mixed_NM = torch.cat([layer.in_proj_qkv(hidden_ND), given.recent_RWM.flatten(0, 1)])
        query, key, value = self._convolve(layer, mixed_NM).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        log_decay_NH = -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden_ND).float() + layer.dt_bias)
        inputs = Inputs(
            query_NHK=query.unflatten(1, (-1, layer.head_k_dim)),
            key_NHK=key.unflatten(1, (-1, layer.head_k_dim)),
            value_NHV=value.unflatten(1, (-1, layer.head_v_dim)),
            log_decay_NH=log_decay_NH.index_select(0, self._taps[-1]),
            beta_NH=layer.in_proj_b(hidden_ND).sigmoid().index_select(0, self._taps[-1]),
        )

        outputs = []
        states: list[torch.Tensor] = []
        for level, part in zip(self._levels, inputs.split([sum(level.lengths) for level in self._levels]), strict=True):
            start_RHKV = given.state_RHKV if level.parent_R is None else states[-1].index_select(0, level.parent_R)
            output_NHV, end_RHKV = self._advance(part, level.lengths, start_RHKV)
            outputs.append(output_NHV)
            states.append(end_RHKV)

        output_NHV = torch.cat(outputs).index_select(0, self._restore_N)
        gated = layer.norm(output_NHV.flatten(0, 1), layer.in_proj_z(hidden_ND).reshape(-1, layer.head_v_dim))
        recent_RWM = mixed_NM.index_select(0, self._recent_RW.flatten()).unflatten(0, self._recent_RW.shape)
        after = States(recent_RWM, torch.cat(states) if len(states) > 1 else states[0])
        return layer.out_proj(gated.reshape(len(hidden_ND), -1)), after

    def _convolve(self, layer: Any, mixed_NM: torch.Tensor) -> torch.Tensor:
        """Convolve each token with those before it on its own path. The result is in the order of the levels."""
        weights = layer.conv1d.weight[:, 0].T.float()
        total_NM = mixed_NM.index_select(0, self._taps[0]) * weights[0]
        for tap_N, weight_M in zip(self._taps[1:], weights[1:], strict=True):
            total_NM = total_NM.addcmul(mixed_NM.index_select(0, tap_N), weight_M)
        output_NM: torch.Tensor = ACT2FN[layer.activation](total_NM.to(mixed_NM.dtype))
        return output_NM

    def _advance(self, inputs: Inputs, lengths: list[int], state_RHKV: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Advance runs side by side. Single tokens at the front, which is where decoding puts them, take one step."""
        singles = 0 if torch.is_grad_enabled() else len(list(takewhile(lambda length: length == 1, lengths)))
        if singles == 0:
            return self._rule.scan(inputs, lengths, state_RHKV)
        if singles == len(lengths):
            return self._rule.step(inputs, state_RHKV)
        front, back = inputs.split([singles, sum(lengths[singles:])])
        stepped = self._rule.step(front, state_RHKV[:singles])
        scanned = self._rule.scan(back, lengths[singles:], state_RHKV[singles:])
        return tuple(torch.cat(pair) for pair in zip(stepped, scanned, strict=True))
