"""Cut many episodes into batches that fit in memory, by the size of their rows."""

from collections.abc import Iterable, Iterator
from typing import Any

BATCH_BYTES = 10 << 20  # as stored, before compression. As Python's objects they take a few times that


def batches(rows: Iterable[dict[str, Any]], limit: int = BATCH_BYTES) -> Iterator[list[dict[str, Any]]]:
    """Group rows, in order, until their `stored_bytes` reach the limit."""
    batch: list[dict[str, Any]] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += row["stored_bytes"]
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
