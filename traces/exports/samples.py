"""Training samples: one row for each chain, with its token ids."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import asdict

from rolltap.traces.exports.base import Export
from rolltap.traces.rewards import reward
from rolltap.traces.samples import by_id, chains, sample_of
from rolltap.traces.store.parquet import VERSION_METADATA

GROUP_TOKENS = 1_000_000
SAMPLES = pa.schema(
    {
        "episode_id": pa.string(),
        "task_id": pa.string(),
        "group_id": pa.string(),
        "reward": pa.float64(),
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float32()),
        "constraints": pa.list_(pa.struct({"start": pa.int64(), "end": pa.int64(), "grammar": pa.string()})),
    },
    metadata=VERSION_METADATA,
)


def write_parquet(export: Export, file: BinaryIO) -> None:
    batch: list[dict[str, Any]] = []
    tokens = 0
    with pq.ParquetWriter(file, SAMPLES, compression="zstd") as writer:
        for row in _rows(export):
            batch.append(row)
            export.rows += 1
            tokens += len(row["input_ids"])
            if tokens >= GROUP_TOKENS:
                writer.write_table(pa.Table.from_pylist(batch, SAMPLES))
                batch, tokens = [], 0
        if batch:
            writer.write_table(pa.Table.from_pylist(batch, SAMPLES))


def write_lines(export: Export, file: BinaryIO) -> None:
    file.writelines(map(export.line, _rows(export)))


def _rows(export: Export) -> Iterator[dict[str, Any]]:
    for trace in export.traces(ids=True):
        episode = trace.episode
        hosted = any(not call.trainable and call.purpose == "task" for call in trace.calls)
        labels = {"task_id": episode.task_id, "group_id": episode.group_id, "reward": reward(trace)}
        calls = by_id(trace)
        found = chains(trace)
        for chain in found:
            sample = sample_of(chain, calls)
            yield labels | asdict(sample) | {"constraints": [asdict(span) for span in sample.constraints]}
        if found:
            export.notes["left out a hosted model's calls from {}: they have no token ids"] += hosted
        elif episode.origin == "scripted":
            export.left_out["a script gave the replies, and no model sampled them"] += 1
        elif hosted:
            export.left_out["a hosted model answered, and it gives no token ids"] += 1
        else:
            export.leave_out_idle(trace)
