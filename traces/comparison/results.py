"""What a comparison needs to know about one episode. Pure functions."""

import json
from collections.abc import Mapping
from typing import Any, Self

from msgspec import Struct

from rolltap.traces.conversation import brief
from rolltap.traces.failures.kinds import excerpt
from rolltap.traces.rewards import reward
from rolltap.traces.samples import by_id, task_calls
from rolltap.traces.types import Trace

FIELDS = "fields"
"""In an episode's metadata: the short columns of its task's row, as text."""

_NOT_OF_THE_TASK = ("phase", "step", "job", "task_digest", "row_digest")


class Result(Struct, frozen=True):
    episode_id: str
    task_id: str | None
    task_digest: str | None
    reward: float | None
    first_message: str
    fields: dict[str, str]  # of its task, with the name of its set under "set"

    @classmethod
    def of(cls, trace: Trace) -> Self:
        metadata = json.loads(trace.episode.metadata)
        return cls(
            episode_id=trace.episode.episode_id,
            task_id=trace.episode.task_id,
            task_digest=metadata.get("task_digest"),
            reward=reward(trace),
            first_message=excerpt(instruction(trace)),
            fields=task_fields(metadata),
        )


def task_fields(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Gather what an episode's metadata says about its task."""
    row = metadata.get(FIELDS)
    labels = dict(row) if isinstance(row, dict) else {}
    labels |= {name: value for name, value in metadata.items() if name not in _NOT_OF_THE_TASK}
    return {name: str(value) for name, value in labels.items() if isinstance(value, str | int | float) and value != ""}


def instruction(trace: Trace) -> str:
    """Give the user's message that the agent's first call answers."""
    calls = task_calls(trace) or trace.calls
    return brief(calls[0], by_id(trace)) if calls else ""
