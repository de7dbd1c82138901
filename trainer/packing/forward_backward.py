"""Run samples through a model as a prefix tree, so that each distinct token is computed once, forward and backward.

A held pass lends its keys, values and recurrent states, detached, to the passes that branch from it. Their gradients
gather there, and go through the held pass together when the last of those has finished.

A model on which a tree would be wrong takes whole samples. Either way, logits exist for a few positions at a time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rolltap.gateway.engines.embedded.delta_net import States, accept_recurrence, delta_layers
from rolltap.trainer.packing.attention import TreeAttention, tree_attention
from rolltap.trainer.packing.logits import logits_from
from rolltap.trainer.packing.prefix_tree import Pass, PrefixTree, Segment, padded_batches
from rolltap.trainer.packing.recurrence import TreeRecurrence
from rolltap.trainer.packing.runner import Inputs, PassRunner
from rolltap.trainer.packing.targets import Masks, Row, Targets, token_logprobs

LOGIT_ROWS = 256  # positions whose logits exist at one time
CPU_LOGIT_ROWS = 160  # a small model's then stay under the 32 MiB that glibc will keep for reuse
IDLE_TOKENS = 2  # with one, some layers take their path for decoding

TokenLoss = Callable[[Targets, torch.Tensor, torch.Tensor], torch.Tensor]
"""Computes the loss of some tokens from their log-probabilities and entropies. It must be a sum over tokens."""


def run_tree(
    model: Any,
    rows: Sequence[Row],
    masks: Masks,
    budget: int,
    temperature: float,
    loss: TokenLoss,
    runner: PassRunner | None = None,
) -> None:
    """Add the loss's gradient to the model's, unless gradients are off."""
    runner = runner or PassRunner(model)
    # The last token that carries loss predicts nothing, and nor do the forced ones after it.
    tree = PrefixTree([row.ids_T[: row.position_L[-1]].tolist() for row in rows])
    rows = [rows[index] for index in tree.order]
    stack: list[_Forward] = []
    accept_recurrence(model)
    with tree_attention(model), runner.running(partial(_idle_tree_inputs, model)):
        for part in tree.passes(budget):
            while len(stack) > part.level:
                stack.pop().backward()
            stack.append(_Forward(model, rows, part, stack, runner))
            _score(stack[-1].head, stack[-1].hidden_NH, rows, masks, part.segments, temperature, loss)
        while stack:
            stack.pop().backward()


def run_padded(
    model: Any,
    rows: Sequence[Row],
    masks: Masks,
    budget: int,
    temperature: float,
    loss: TokenLoss,
    runner: PassRunner | None = None,
) -> None:
    """Do what `run_tree` does, with each sample whole and on transformers' own layers."""
    runner = runner or PassRunner(model)
    with runner.running(partial(_idle_inputs, model)):
        for indices in padded_batches([len(row.ids_T) for row in rows], budget):
            ids = [torch.from_numpy(rows[index].ids_T) for index in indices]
            ids_BT = pad_sequence(ids, batch_first=True).to(model.device)
            real_BT = pad_sequence([torch.ones_like(ids_T) for ids_T in ids], batch_first=True).to(model.device)
            output = runner.forward({"input_ids": ids_BT, "attention_mask": real_BT, "use_cache": False})
            hidden_NH = output.last_hidden_state.flatten(0, 1)
            leaf_NH = hidden_NH.detach().requires_grad_(hidden_NH.requires_grad)
            segments = [Segment(range(index, index + 1), start=0, end=ids_BT.shape[1]) for index in indices]
            _score(partial(logits_from, model, type(output)), leaf_NH, rows, masks, segments, temperature, loss)
            runner.backward([hidden_NH], [leaf_NH.grad])


@torch.no_grad()
def measure_logprobs(run: Callable[[TokenLoss], None], rows: Sequence[Row], device: torch.device) -> torch.Tensor:
    """Return the log-probability of each token that carries loss, by its index. `run` does the forward pass."""
    logprobs_N = torch.empty(sum(len(row.position_L) for row in rows), device=device)

    def keep(targets: Targets, logprob_L: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        logprobs_N[targets.index_L] = logprob_L.float()
        return logprobs_N.new_zeros(())

    run(keep)
    return logprobs_N


def _idle_inputs(model: Any) -> Inputs:
    return {"input_ids": torch.zeros(1, IDLE_TOKENS, dtype=torch.long, device=model.device), "use_cache": False}


def _idle_tree_inputs(model: Any) -> Inputs:
    part = Pass([Segment(range(1), start=0, end=IDLE_TOKENS)], level=0, held=False)
    attention = TreeAttention(part.segments, [], model)
    attention.take_states()  # so that it keeps none
    return _idle_inputs(model) | {"tree": attention, "recurrence": _recurrence(model, part, [])}


class _Forward:
    """One pass through the decoder. Its outputs are cut from the graph, and gather gradients until `backward`."""

    def __init__(
        self, model: Any, rows: Sequence[Row], part: Pass, held: Sequence["_Forward"], runner: PassRunner
    ) -> None:
        segments = part.segments
        self._runner = runner
        self._cuts: list[tuple[torch.Tensor, torch.Tensor]] = []  # each output, and its detached copy
        self.segments: Sequence[Segment] = segments
        self.start: int = segments[0].start
        # A later held pass may leave an earlier one part of the way along.
        context = [(earlier.states, later.start - earlier.start) for earlier, later in pairwise(held)]
        if held:
            context.append((held[-1].states, len(held[-1].hidden_NH)))
        attention = TreeAttention(segments, context, model)
        recurrence = _recurrence(model, part, held)
        ids_N = np.concatenate([rows[segment.rows.start].ids_T[segment.start : segment.end] for segment in segments])
        position_N = np.concatenate([np.arange(segment.start, segment.end) for segment in segments])
        inputs = {
            "input_ids": torch.from_numpy(ids_N)[None].to(model.device),
            "position_ids": torch.from_numpy(position_N)[None].to(model.device),
            "use_cache": False,
            "tree": attention,
            "recurrence": recurrence,
        }
        output = runner.forward(inputs)
        self.head = partial(logits_from, model, type(output))
        hidden_1NH = output.last_hidden_state
        self.hidden_NH: torch.Tensor = self._cut(hidden_1NH[0], hidden_1NH.dtype)
        states = attention.take_states()
        # Many passes add to their gradients, so those are in float32.
        self.states: dict[int, torch.Tensor] = {
            layer: self._cut(own_2HND, torch.float32) for layer, own_2HND in states.items() if part.held
        }
        self.recurrent_states: dict[int, States] = {
            layer: States(*(self._cut(field, torch.float32) for field in after))
            for layer, after in (recurrence.take_states() if recurrence else {}).items()
        }

    def _cut(self, output: torch.Tensor, gradient_dtype: torch.dtype) -> torch.Tensor:
        leaf = output.detach().requires_grad_(output.requires_grad)
        leaf.grad_dtype = gradient_dtype
        self._cuts.append((output, leaf))
        return leaf

    def backward(self) -> None:
        outputs = [output for output, _ in self._cuts]
        gradients = [None if leaf.grad is None else leaf.grad.to(output.dtype) for output, leaf in self._cuts]
        self._runner.backward(outputs, gradients)


def _recurrence(model: Any, part: Pass, held: Sequence[_Forward]) -> TreeRecurrence | None:
    layers = delta_layers(model)
    if not layers:
        return None
    trunk, trunk_states = (held[-1].segments, held[-1].recurrent_states) if held else ((), {})
    return TreeRecurrence(part.segments, trunk, trunk_states, layers[0], held=part.held)


def _score(
    head: Callable[[torch.Tensor], torch.Tensor],
    hidden_NH: torch.Tensor,
    rows: Sequence[Row],
    masks: Masks,
    segments: Sequence[Segment],
    temperature: float,
    loss: TokenLoss,
) -> None:
    """Compute a pass's loss, a chunk of logits at a time. Each takes its backward pass at once, so none is kept."""
    sources = []
    tables = []
    offset = 0
    for segment in segments:
        for row in (rows[index] for index in segment.rows):
            # Token t is predicted at position t - 1. Samples that part there share that position's logits.
            first, stop = row.position_L.searchsorted([segment.start + 1, segment.end + 1])
            source_L = row.position_L[first:stop] - 1 - segment.start + offset
            sources.append(source_L * len(masks) + row.mask_L[first:stop])  # one position may have several masks
            tables.append(row.table_LF[first:stop])
        offset += segment.tokens
    key_U, unique_L = np.unique(np.concatenate(sources), return_inverse=True)
    source_U, mask_U = np.divmod(key_U, len(masks))
    table_LF = np.concatenate(tables)
    device = hidden_NH.device
    rows_at_once = min(LOGIT_ROWS, CPU_LOGIT_ROWS) if hidden_NH.is_cpu else LOGIT_ROWS
    for start in range(0, len(source_U), rows_at_once):
        stop = start + rows_at_once
        here_L = (unique_L >= start) & (unique_L < stop)
        targets = Targets.of(table_LF[here_L], device)
        row_M = torch.from_numpy(unique_L[here_L] - start).to(device)
        source_C = torch.from_numpy(source_U[start:stop]).to(device)
        logits_CV = head(hidden_NH.index_select(0, source_C)).float() / temperature
        logprob_M, entropy_M = token_logprobs(logits_CV, masks.of(mask_U[start:stop]), row_M, targets.token_L)
        value = loss(targets, logprob_M, entropy_M)
        if value.requires_grad:
            torch.autograd.backward(value)
