"""Linear attention over a pass of a prefix tree: each segment starts from the state that its parent ends in."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rolltap.gateway.engines.embedded.delta_net import Run, Scan, States, empty_states, rule_for
from rolltap.trainer.packing.prefix_tree import Segment


class TreeRecurrence:
    """The recurrence of one pass.

    `trunk` is the held pass that this one branches from, and `trunk_states` has the states after its segments, by
    layer. Both are empty at the root. `layer` is any of the model's linear-attention layers.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        trunk: Sequence[Segment],
        trunk_states: Mapping[int, States],
        layer: Any,
        held: bool,
    ) -> None:
        self._states: dict[int, States] | None = {} if held else None
        self._trunk_states = trunk_states
        row_ending_at = {segment.end: row for row, segment in enumerate(trunk)}
        runs = []
        rows = []  # where each segment with no parent in this pass leaves the trunk
        path: list[int] = []  # the present segment's ancestors
        for at, segment in enumerate(segments):
            while path and not segments[path[-1]].leads_to(segment):
                path.pop()
            runs.append(Run(segment.tokens, parent=path[-1] if path else None))
            if not path:
                rows.append(row_ending_at[segment.start] if trunk else 0)
            path.append(at)
        self._row_R = torch.tensor(rows, device=layer.conv1d.weight.device)
        self._scan = Scan(runs, layer, rule_for(layer, backward=True))

    def take_states(self) -> dict[int, States]:
        """Hand over a held pass's states, by layer. A checkpointed graph holds this object, so it keeps none."""
        states, self._states = self._states, None
        return states or {}

    def __call__(self, layer: Any, hidden_ND: torch.Tensor) -> torch.Tensor:
        if self._trunk_states:
            given = self._trunk_states[layer.layer_idx].select(self._row_R)
        else:
            given = States(*(field.zero_() for field in empty_states(layer, len(self._row_R))))
        output_ND, after = self._scan(layer, hidden_ND, given)
        if self._states is not None:
            self._states[layer.layer_idx] = after  # a held pass is one path, so they are in its segments' order
        return output_ND
