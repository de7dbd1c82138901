"""What the trace store alone costs: CPU, bytes and memory to write a call, and CPU to look an episode up.

    .venv/bin/python benchmarks/store.py [CALLS]

A call adds 1.7 kB of Python's own library as text, 380 prompt ids, and 128 sampled ids with log-probabilities.
"""

import asyncio
import random
import resource
import secrets
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import uvloop
from msgspec.structs import replace

from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Call, Message

CLIENTS = 16
TURNS = 20
SMALL_FILES = 500


def templates(count: int = 500) -> list[Call]:
    """More than a row group holds, so that reusing them does not flatter the compression."""
    rng, library = random.Random(0), Path(sysconfig.get_path("stdlib"))
    text = "".join(path.read_bytes().decode("ascii", "ignore") for path in sorted(library.glob("*.py")))
    return [
        Call(
            call_id="",
            episode_id="",
            prompt_ids=tuple(int(49152 ** rng.random()) for _ in range(380)),
            sampled_ids=tuple(int(49152 ** rng.random()) for _ in range(128)),
            logprobs=tuple(-rng.expovariate(2) for _ in range(128)),
            messages=(Message("user", text[at : at + 1200]),),
            reply=Message("assistant", text[at + 1200 : at + 1700]),
        )
        for at in range(0, count * 1700, 1700)
    ]


def call(pool: list[Call], name: str, number: int) -> Call:
    ids = {"call_id": secrets.token_hex(8), "history_hash": secrets.token_hex(16)}
    return replace(random.choice(pool), episode_id=f"{name}-{number // TURNS}", **ids)


async def write(writer: TraceWriter, pool: list[Call], name: str, calls: int) -> None:
    async def client(name: str) -> None:
        for number in range(calls // CLIENTS):
            await writer.append([call(pool, name, number)])

    await asyncio.gather(*(client(f"{name}{number}") for number in range(CLIENTS)))


def show(label: str, value: float, unit: str) -> None:
    print(f"| {label} | {value:,.{0 if value >= 100 else 3}f} {unit} |", flush=True)


def timed(label: str, times: int, work: Callable[[int], object]) -> None:
    began = time.thread_time()
    for number in range(times):
        work(number)
    show(label, 1000 * (time.thread_time() - began) / times, "ms")


async def main(folder: Path, calls: int) -> None:
    pool, writer = templates(), TraceWriter(folder)
    print("| figure | value |\n|---|---|")
    began = time.process_time()
    await write(writer, pool, "bulk", calls)
    await writer.close()
    show("CPU to write a call, all threads", 1000 * (time.process_time() - began) / calls, "ms")
    show("disk for a call", sum(path.stat().st_size for path in folder.glob("*/*")) / calls, "bytes")
    show("peak memory of the process", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, "MB")

    with patch.object(Compactor, "tidy"):
        for number in range(SMALL_FILES):
            writer = TraceWriter(folder)
            await writer.append([call(pool, "small", number * TURNS)])
            await writer.close()
        writer, reader = TraceWriter(folder), TraceReader(folder)
        await write(writer, pool, "live", 1280)
        files, live = Compactor(folder).count_files(), sum(p.stat().st_size for p in folder.glob("journal/*"))
        timed(f"first lookup, in {files} files and a journal of {live / 1e6:.0f} MB", 1, lambda _: reader.read(["?"]))
        timed("an unknown episode", 2000, lambda number: reader.read([f"unknown-{number}"]))
        timed("first lookup of a history", 1, lambda _: reader.episodes_with_history(["?"]))
        timed("20 unknown histories", 500, lambda n: reader.episodes_with_history([f"{n}-{k}" for k in range(20)]))
        timed(f"{TURNS} calls from the journal", CLIENTS, lambda number: reader.read([f"live{number}-1"])[0])
        timed(f"{TURNS} calls from Parquet", CLIENTS, lambda number: reader.read([f"bulk{number}-1"])[0])
        mark = writer.mark()
        timed("asking if another writer changed an episode", 10_000, lambda _: writer.changed_elsewhere("?", mark))
        await writer.close()
    timed(f"compacting the {SMALL_FILES} small files", 1, lambda _: Compactor(folder).compact())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(main(Path(name), int(sys.argv[1]) if sys.argv[1:] else 100_000))
