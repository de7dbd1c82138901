"""What every format is given."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rolltap.traces.conversation import missing_call, parsed
from rolltap.traces.exports.masking import Masker
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter
from rolltap.traces.store.parquet import hiding_rows
from rolltap.traces.types import Tool, ToolCall, Trace

encode = msgspec.json.Encoder().encode


@dataclass
class Export:
    dataset: Dataset
    chosen: Filter
    masker: Masker | None = None
    rows: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # episodes, by the reason
    notes: Counter[str] = field(default_factory=Counter)  # episodes, by a warning that has {} for their number
    broken: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Tell whether everything could be read so far."""
        return not self.broken and not hiding_rows(self.dataset.problems)

    def traces(self, ids: bool = False) -> Iterator[Trace]:
        return self.usable(self.dataset.traces(self.chosen, ids and not self.masker))

    def usable(self, traces: Iterable[Trace]) -> Iterator[Trace]:
        for trace in traces:
            if missing := missing_call(trace):
                key = trace.episode.episode_id
                self.broken.append(f"episode {key} is left out: it builds on call {missing}, which is missing")
            else:
                yield self.masker.trace(trace) if self.masker else trace

    def line(self, row: object) -> bytes:
        self.rows += 1
        return encode(row) + b"\n"

    def leave_out_idle(self, trace: Trace) -> None:
        self.left_out["no task call was delivered" if trace.calls else "no call was made"] += 1


def present(**fields: Any) -> dict[str, Any]:
    """Build a dict of the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def arguments(call: ToolCall) -> dict[str, Any]:
    """Give a tool call's arguments as an object, which every format wants. Other text goes under `input`."""
    found = parsed(call.arguments)
    return {"input": call.arguments} if found is None else found


def function(tool: Tool) -> dict[str, Any]:
    return present(name=tool.name, description=tool.description, parameters=tool.parameters and parsed(tool.parameters))


def openai_tools(tools: Iterable[Tool]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function(tool)} for tool in tools]
