"""CSV: one row for each episode."""

import csv
import io
from datetime import datetime
from typing import BinaryIO

from rolltap.traces.conversation import brief, work_chains
from rolltap.traces.exports.base import Export
from rolltap.traces.failures.rules import failures
from rolltap.traces.query.batching import batches
from rolltap.traces.query.dataset import OLDEST_FIRST, SUMMARY_COLUMNS
from rolltap.traces.samples import by_id
from rolltap.traces.store.parquet import records
from rolltap.traces.types import Message, Trace

TEXTS = ("failure", "failure_call", "failure_evidence", "instruction", "last_reply", "evidence", "confession")
CELL_CHARACTERS = 32_000  # Excel splits a cell of over 32,767 across rows
_FORMULA = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def write(export: Export, file: BinaryIO) -> None:
    data = export.dataset.table(f"SELECT {SUMMARY_COLUMNS}, stored_bytes FROM chosen {OLDEST_FIRST}", export.chosen)
    names = data.column_names[:-1]
    rows = (row for start in range(0, len(data), 4096) for row in records(data.slice(start, 4096)))
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # without the BOM, Excel guesses another encoding
    writer = csv.writer(text)
    writer.writerow([*names, *TEXTS])
    for batch in batches(rows):
        summaries = {row["episode_id"]: row for row in batch}
        for trace in export.usable(export.dataset.reader.read(summaries, ids=False)):
            row = summaries[trace.episode.episode_id]
            row |= {"task_id": trace.episode.task_id, "group_id": trace.episode.group_id}
            if export.masker and row["phase"]:
                row["phase"] = export.masker.text(row["phase"])
            texts = _texts(trace)
            if any(len(cell or "") > CELL_CHARACTERS for cell in texts):
                export.notes[f"cut the long texts of {{}} at {CELL_CHARACTERS:,} characters"] += 1
            cells = [row[name] for name in names] + texts
            writer.writerow(map(_cell, cells))
            export.rows += 1
    text.flush()
    text.detach()


def _texts(trace: Trace) -> list[str | None]:
    """Give the cells of the columns in TEXTS."""
    chains = work_chains(trace)
    main = [call for chain in chains if chain.agent == chains[0].agent for call in chain.calls]
    reply = max(main, key=lambda call: call.recorded_at).reply if main else Message("assistant")
    tool_calls = [f"{call.name}({call.arguments})" for call in reply.tool_calls]
    failure = next(iter(failures(trace)), None)
    failure_cells = (failure.kind, failure.call_id, failure.evidence) if failure else (None, None, None)
    return [
        *failure_cells,
        brief(main[0], by_id(trace)) if main else None,
        "\n".join(filter(None, [reply.content, *tool_calls])),
        "\n".join(f"{score.name}: {score.evidence}" for score in trace.scores if score.evidence),
        trace.confessions[-1].text if trace.confessions else None,
    ]


def _cell(value: object) -> object:
    """Format a cell. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    text = value[:CELL_CHARACTERS].replace("\0", "\ufffd")  # pandas ends a cell at a NUL
    if text.lstrip().startswith(_FORMULA) or text.startswith(("\t", "\r")):
        return f"'{text}"
    return text
