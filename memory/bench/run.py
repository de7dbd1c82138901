"""Run the parts that were asked for, in a memory file of their own, and print their tables."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from rolltap.core.errors import RolltapError
from rolltap.core.figures import Tables, table_lines
from rolltap.core.settings import validated
from rolltap.core.terminal import say
from rolltap.memory.bench import bottleneck, control, evidence, facts
from rolltap.memory.bench.cases import CASES, Cases, read_cases
from rolltap.memory.bench.reader import Reader, dialogue
from rolltap.memory.settings import MemorySettings
from rolltap.memory.store.file import MemoryFile


def run(
    url: str,
    model: str,
    part: str,
    cases: Sequence[Path],
    limit: int | None,
    answers: int | None,
    concurrency: int,
    options: Mapping[str, object],
    out: Path | None,
) -> None:
    if not url.startswith(("http://", "https://")):
        raise RolltapError(f"--url: expected a URL such as http://127.0.0.1:8000/v1, found {url!r}")
    if (cases or limit) and part not in ("facts", "all"):
        raise RolltapError("--cases and --limit are for --part facts")
    if answers is not None and part != "facts":
        raise RolltapError("--answers is for --part facts alone")
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise RolltapError(f"--out: {out} is a folder, or lies in none")
    histories = read_cases(cases or [CASES], limit)
    reader = Reader(url, model, concurrency, questions=answers)
    if answers != 0:
        reader.answers([dialogue("Hello.")])  # a wrong address shows before any model loads
    found = Tables()
    with TemporaryDirectory() as folder:
        settings = validated(MemorySettings, {"file": Path(folder, "bench.db"), **options}, "")
        with closing(MemoryFile(settings)) as memory_file:
            parts: dict[str, Callable[[], Tables]] = {
                "facts": lambda: measure_cases(memory_file, reader, histories),
                "controller": lambda: control.measure(memory_file, reader, progress),
                "bottleneck": lambda: bottleneck.measure(memory_file, reader, progress),
            }
            for name in parts if part == "all" else [part]:
                show(tables := parts[name]())
                found |= tables
                if out:
                    out.write_bytes(msgspec.json.format(msgspec.json.encode({"model": model, "tables": found})))


def measure_cases(memory_file: MemoryFile, reader: Reader, cases: Cases) -> Tables:
    tables = Tables()
    if cases.own:
        tables |= facts.measure(memory_file, reader, cases.own, progress)
    if cases.conversations:
        tables |= evidence.measure(memory_file, reader, cases.conversations, progress)
    return tables


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(tables: Tables) -> None:
    say("\n".join(table_lines(tables)))
