"""The few facts about each episode that only its whole trace gives. Each is read once, and again if it changes."""

import time
from typing import NamedTuple, Self

from msgspec import Struct

from rolltap.traces.comparison.results import Result
from rolltap.traces.failures.errors import reported_error
from rolltap.traces.query.batching import BATCH_BYTES, batches
from rolltap.traces.query.dataset import OLDEST_FIRST, Dataset
from rolltap.traces.query.filters import Filter
from rolltap.traces.rewards import named_metrics, reward
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Call, Trace


class Cost(NamedTuple):
    """Of one call."""

    route: str | None
    purpose: str
    prompt_tokens: int
    sampled_tokens: int
    seconds: float

    @classmethod
    def of(cls, call: Call) -> Self:
        seconds = (call.recorded_at - call.started_at).total_seconds()
        return cls(call.route, call.purpose, call.prompt_tokens, call.completion_tokens, seconds)


class ToolUse(NamedTuple):
    name: str
    is_error: bool | None  # None if no later request held its result


class Digest(Struct, frozen=True):
    result: Result
    metrics: dict[str, float]  # none if it is unscored, as in a run's curves
    tools: list[ToolUse]
    turns: list[Cost]
    other_calls: list[Cost]  # to other routes, and side calls, graders' and confessions

    @classmethod
    def of(cls, trace: Trace) -> Self:
        turns = task_calls(trace)
        return cls(
            result=Result.of(trace),
            metrics={} if reward(trace) is None else named_metrics(trace.scores),
            tools=_tool_uses(turns),
            turns=[Cost.of(call) for call in turns],
            other_calls=[Cost.of(call) for call in trace.calls if call.purpose != "task"],
        )


def _tool_uses(turns: list[Call]) -> list[ToolUse]:
    """Match each tool call with the first later result that has its id. An id may be used again."""
    uses: list[ToolUse] = []
    waiting: dict[str | None, int] = {}
    for call in turns:
        for message in call.messages:
            if message.role == "tool" and message.tool_call_id in waiting:
                index = waiting.pop(message.tool_call_id)
                uses[index] = ToolUse(uses[index].name, is_error=bool(reported_error(message.content)))
        for tool_call in call.reply.tool_calls:
            waiting[tool_call.id] = len(uses)
            uses.append(ToolUse(tool_call.name, is_error=None))
    return uses


class Digests:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._digests: dict[str, Digest] = {}
        self._versions: dict[str, object] = {}

    def read(self, chosen: Filter, seconds: float) -> tuple[list[Digest], float]:
        """Read for about so long. Returns the chosen episodes' digests so far, and the share that is left."""
        select = "SELECT episode_id, stored_bytes, hash(updated_at, calls) AS version FROM chosen"
        rows = self._dataset.query(f"{select} {OLDEST_FIRST}", chosen)
        stale = [row for row in rows if self._versions.get(row["episode_id"]) != row["version"]]
        waiting = len(stale)
        deadline = time.monotonic() + seconds
        for batch in batches(stale if seconds else [], BATCH_BYTES // 4):
            versions = {row["episode_id"]: row["version"] for row in batch}
            for trace in self._dataset.reader.read(list(versions), ids=False):
                self._digests[trace.episode.episode_id] = Digest.of(trace)
            self._versions |= versions
            waiting -= len(batch)
            if time.monotonic() > deadline:
                break
        digests = [self._digests[row["episode_id"]] for row in rows if row["episode_id"] in self._digests]
        return digests, waiting / max(1, len(rows))
