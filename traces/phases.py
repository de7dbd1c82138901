"""The part of a run that an episode belongs to: the `phase` in its metadata."""

import json
import re
from typing import Self

from rolltap.traces.types import Episode

_EVALUATIONS = (
    r"(.*-)?(validation|heldout)(-.*)?",  # also heldout-before, heldout-sft and confession-heldout
    r"against",  # the other checkpoint of a comparison
    r"no-memory",  # held-out tasks, with memory off
    r"probes-[0-9]+",
    r"variant:.*",  # one variant of an ablation
)
EVALUATION_PATTERN = f"(?s){'|'.join(_EVALUATIONS)}"
"""Matches the whole name of an evaluation phase, in Python and in DuckDB."""


class Phase(str):
    """A phase's name, as it is stored. Users may add their own, so there is no closed list."""

    __slots__ = ()

    @classmethod
    def of(cls, episode: Episode) -> Self:
        """Read an episode's phase. It is empty if the episode has none."""
        return cls(json.loads(episode.metadata).get("phase") or "")

    @property
    def is_evaluation(self) -> bool:
        """Tell whether its episodes only measure, so that nothing may be trained on them."""
        return re.fullmatch(EVALUATION_PATTERN, self) is not None
