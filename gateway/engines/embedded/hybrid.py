"""Batch and share prefixes for a hybrid model, some of whose layers carry a recurrent state in place of keys."""

from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import torch

from rolltap.gateway.engines.embedded.delta_net import (
    Run,
    Scan,
    accept_recurrence,
    delta_layers,
    empty_states,
    rule_for,
)
from rolltap.gateway.engines.embedded.prefix_tree import ROOT
from rolltap.gateway.engines.embedded.runners import Decoding, Queries, TreeRunner, Tuning

MIN_STATES = 4
MAX_STATES = 1024
ZEROS = 0  # the row of the state before any token


class StateRows:
    """Which row of the state cache holds the state after which slot's token."""

    def __init__(self, capacity: int) -> None:
        self._rows: OrderedDict[int, int] = OrderedDict()  # the one used longest ago is first
        self._free = list(range(capacity, ZEROS, -1))
        self.snapshots: set[int] = set()  # slots whose state stays when its sequence moves on

    def __contains__(self, slot: int) -> bool:
        return slot in self._rows

    def read(self, slot: int) -> int:
        if slot == ROOT:
            return ZEROS
        self._rows.move_to_end(slot)
        return self._rows[slot]

    def write(self, slot: int, in_use: Collection[int]) -> int:
        if slot not in self._rows:
            if not self._free:
                self.forget(next(oldest for oldest in self._rows if oldest not in in_use))
            self._rows[slot] = self._free.pop()
        return self.read(slot)

    def forget(self, slot: int) -> None:
        if slot in self._rows:
            self._free.append(self._rows.pop(slot))
            self.snapshots.discard(slot)


class HybridRunner(TreeRunner):
    """A prefix can be reused only where its state is cached, and one state outweighs a thousand tokens' keys.

    So states are kept where calls are likely to start: before a prompt's last token, for the rest of its group; at
    a reply's end, for the next turn; and where two prompts were seen to part.
    """

    def __init__(self, model: Any, context_window: int, cache_bytes: int, tuning: Tuning | None = None) -> None:
        accept_recurrence(model)
        layers = delta_layers(model)
        state_bytes = len(layers) * sum(field.nbytes for field in empty_states(layers[0], 1))
        self._capacity = min(max(cache_bytes // 2 // state_bytes, MIN_STATES), MAX_STATES)
        super().__init__(model, context_window, cache_bytes - self._capacity * state_bytes, tuning)
        self._layer = layers[0]
        self._rule = rule_for(layers[0], backward=False)
        self._states = {layer.layer_idx: empty_states(layer, 1 + self._capacity) for layer in layers}
        for states in self._states.values():
            for field in states:
                field[ZEROS] = 0
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._rows = StateRows(self._capacity)
        self._runs: dict[int, tuple[int, list[int]]] = {}  # of this pass. First slot -> the slot before, and all slots
        self._snapshots: list[int] = []  # of this pass

    def _fit(self, sequences: list[Decoding]) -> list[Decoding]:
        """Leave half of the states to episodes that are between calls."""
        return super()._fit(sequences[: self._capacity // 2])

    def _extend(self, sequence: Decoding, queries: Queries) -> bool:
        cached = self._resume(sequence)
        start = len(sequence.slots)
        before = sequence.slots[-1] if sequence.slots else ROOT
        first = self._tree.child(before, sequence.ids[start])
        if first is not None and first in self._runs:
            # Another sequence computes this token. Share it if it is the last of both, or else wait for its state.
            shares = sequence.pending == 1 and len(self._runs[first][1]) == 1
            if shares:
                sequence.slots.append(first)
            return shares

        snapshots = [end for end in (cached, sequence.prompt_tokens - 1) if end > start]
        stop = min(*snapshots, len(sequence.ids), start + self._tuning.pass_tokens - len(queries))
        slot = before
        for position in range(start, stop):
            token = sequence.ids[position]
            child = self._tree.child(slot, token)
            if child is None:
                child = self._tree.add(slot, token)
                self._rows.forget(child)  # of the token that had this slot before
            slot = child
            queries[slot] = token, position
            sequence.slots.append(slot)
        self._runs[sequence.slots[start]] = before, sequence.slots[start:].tolist()
        if stop in snapshots:
            self._snapshots.append(slot)
        return True

    def _resume(self, sequence: Decoding) -> int:
        """Skip to the last cached state before the sequence's last token. Returns how far its keys are cached."""
        start = len(sequence.slots)
        slot = sequence.slots[-1] if sequence.slots else ROOT
        ahead: list[int] = []
        usable = 0
        for token in sequence.ids[start:-1]:
            child = self._tree.child(slot, token)
            if child is None:
                break
            slot = child
            ahead.append(slot)
            if slot in self._rows:
                usable = len(ahead)
        sequence.slots.extend(ahead[:usable])
        return start + len(ahead)

    def _model_options(self, sequences: list[Decoding]) -> dict[str, Any]:
        runs = list(self._runs.values())
        read = [self._rows.read(before) for before, _ in runs]
        # Each layer reads all its states before it writes any, so a row that is freed here can be written at once.
        in_use = {sequence.slots[-1] for sequence in sequences if sequence.slots}
        for before, _ in runs:
            if before not in in_use and before not in self._rows.snapshots:
                self._rows.forget(before)
        write = [self._rows.write(slots[-1], in_use) for _, slots in runs]
        self._rows.snapshots.update(self._snapshots)
        self._runs = {}
        self._snapshots = []

        read_R, write_R = torch.tensor([read, write], device=self._device)
        scan = Scan([Run(len(slots)) for _, slots in runs], self._layer, self._rule)

        def recurrence(layer: Any, hidden_ND: torch.Tensor) -> torch.Tensor:
            cache = self._states[layer.layer_idx]
            output_ND, after = scan(layer, hidden_ND, cache.select(read_R))
            for field, new in zip(cache, after, strict=True):
                field.index_copy_(0, write_R, new)
            return output_ND

        return {"recurrence": recurrence}
