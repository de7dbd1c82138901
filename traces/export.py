"""Write traces in the forms that other tools take."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import asdict

from rolltap.traces.disk import appearing_whole
from rolltap.traces.errors import RolltapError
from rolltap.traces.parquet import VERSION_METADATA
from rolltap.traces.reader import TraceReader
from rolltap.traces.rewards import reward
from rolltap.traces.samples import chains, samples
from rolltap.traces.types import Trace

Warn = Callable[[str], None]

SAMPLES = pa.schema(
    {
        "episode_id": pa.string(),
        "task_id": pa.string(),
        "group_id": pa.string(),
        "reward": pa.float64(),
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float32()),
    },
    metadata=VERSION_METADATA,
)


def export_samples(traces: Iterable[Trace], out: Path, warn: Warn) -> int:
    """One row for each chain. Returns how many."""
    rows = (
        {"task_id": trace.episode.task_id, "group_id": trace.episode.group_id, "reward": reward(trace)} | asdict(sample)
        for trace in _trainable(traces, warn)
        for sample in samples(trace)
    )
    count = 0
    out.parent.mkdir(parents=True, exist_ok=True)
    with appearing_whole(out) as partial, pq.ParquetWriter(partial, SAMPLES, compression="zstd") as writer:
        while batch := list(islice(rows, 256)):
            writer.write_table(pa.Table.from_pylist(batch, SAMPLES))
            count += len(batch)
    return count


FORMATS: dict[str, Callable[[Iterable[Trace], Path, Warn], int]] = {"samples": export_samples}


def export(reader: TraceReader, form: str, out: Path, warn: Warn) -> int:
    if form not in FORMATS:
        raise RolltapError(f"--format: {form!r} is not one of {', '.join(FORMATS)}")
    if out.is_dir() or out.resolve().parent.parent == reader.folder.resolve():
        raise RolltapError(f"--out: {out} is a folder, or lies among the tables. Name a file elsewhere.")
    return FORMATS[form](_whole(reader, warn), out, warn)


def _whole(traces: Iterable[Trace], warn: Warn) -> Iterator[Trace]:
    for trace in traces:
        if missing := {call.parent_id for call in trace.calls} - {None, *(call.call_id for call in trace.calls)}:
            warn(f"episode {trace.episode.episode_id} is left out: it builds on call {missing.pop()}, which is missing")
        else:
            yield trace


def _trainable(traces: Iterable[Trace], warn: Warn) -> Iterator[Trace]:
    left_out: Counter[str] = Counter()
    mixed = 0
    for trace in traces:
        hosted = any(not call.trainable and call.purpose == "task" for call in trace.calls)
        if chains(trace):
            mixed += hosted
            yield trace
        elif trace.episode.origin == "scripted":
            left_out["a script gave the replies, and no model sampled them"] += 1
        elif hosted:
            left_out["a hosted model answered, and it gives no token ids"] += 1
        else:
            left_out["no task call was delivered" if trace.calls else "no call was made"] += 1
    for why, count in left_out.most_common():
        warn(f"left out {_episodes(count)}: {why}")
    if mixed:
        warn(f"left out a hosted model's calls from {_episodes(mixed)}: they have no token ids")


def _episodes(count: int) -> str:
    return f"{count} episode{'s' * (count != 1)}"
