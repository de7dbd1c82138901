"""Trace folders made by hand, and a viewer over them."""

from contextlib import asynccontextmanager

from typer.testing import CliRunner

from rolltap.cli import app
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Call, Episode, Message, Score
from rolltap.viewer.library import Library
from rolltap.viewer.server import viewing

EXPORTS = {"samples": "parquet", "sft": "jsonl", "dpo": "jsonl", "atif": "jsonl", "otel": "jsonl", "csv": "csv"}


def command(*arguments, status=0):
    """Run `rolltap traces` in this process. A RolltapError is raised, where the program would print it."""
    result = CliRunner().invoke(app, ["traces", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def played(key, reward=1.0, asked="Do it.", said=("ok",), version=0, **labels):
    """An ended episode's rows: one chain, with a call for each thing said."""
    rows, length = [Episode(episode_id=key, **{"status": "done"} | labels)], 0
    for turn, reply in enumerate(said):
        rows.append(
            Call(
                call_id=f"{key}.{turn}",
                episode_id=key,
                parent_id=f"{key}.{turn - 1}" if turn else None,
                new_chain=None if turn else "first",
                shared_tokens=length,
                prompt_ids=(5, 6),
                sampled_ids=(7,),
                logprobs=(-0.5,),
                prompt_tokens=length + 2,
                completion_tokens=1,
                shared_messages=2 * turn,
                messages=(Message("user", f"result {turn}" if turn else asked),),
                tools=None if turn else (),
                reply=reply if isinstance(reply, Message) else Message("assistant", reply),
                finish_reason="stop",
                weight_version=version,
            )
        )
        length += 3
    return rows + [Score(episode_id=key, value=reward)] * (reward is not None)


async def write(folder, *episodes):
    """They become one Parquet file in each table."""
    writer = TraceWriter(folder)
    await writer.append([row for rows in episodes for row in rows])
    await writer.close()
    return folder


@asynccontextmanager
async def viewing_all(*folders):
    with Library(folders) as library:
        async with viewing(library) as url:
            yield url


def spoil_pages(path):
    """Its footer stays whole, so only the pages' checksums can tell."""
    import pyarrow.parquet as pq

    data, group = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(0)
    for column in map(group.column, range(group.num_columns)):
        data[column.data_page_offset + column.total_compressed_size - 1] ^= 0xFF
    path.write_bytes(data)
