"""Run a check's parts, each in a process of its own and within a time budget, and keep one report. No torch."""

import json
import os
import resource
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "ROLLTAP_CHECK_FOLDER"
FAILED = "FAILED"
LOG_LINES = 60  # of a failed part, in the report

Row = dict[str, Any]


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    seconds: float  # it may also use what earlier parts left of theirs
    is_baseline: bool = False  # another program: once it has given a row, its slowness is a result and no failure
    starts_early: bool = False  # it runs beside the parts before it, and its time counts from its own turn


@dataclass(frozen=True)
class Outcome:
    part: Part
    seconds: float
    result: str
    log: str

    @property
    def failed(self) -> bool:
        return self.result.startswith(FAILED)


def shared_folder() -> Path:
    """Return the folder in which the parts leave files for each other."""
    return Path(os.environ[FOLDER_VARIABLE])


def add_row(table: str, row: Mapping[str, Any]) -> None:
    """Add a row to a table of the report. It stays even if this part then fails."""
    with (shared_folder() / "rows.jsonl").open("a") as file:
        file.write(json.dumps([table, row]) + "\n")


def read_tables(folder: Path) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {}
    for line in (folder / "rows.jsonl").read_text().splitlines():
        table, row = json.loads(line)
        tables.setdefault(table, []).append(row)
    return tables


def run_parts(parts: Sequence[Part], folder: Path, report: Path, heading: str) -> bool:
    """Run every part, and return whether all passed. The report is written after each, so a kill does not lose it."""
    (folder / "rows.jsonl").touch()
    outcomes: list[Outcome] = []
    deadline = time.monotonic()
    report.write_text(_report(heading, parts, outcomes, {}))
    with ExitStack() as stack:

        def start(index: int) -> subprocess.Popen[bytes]:
            process = _start(parts[index], folder, folder / f"{index}.log")
            stack.callback(_kill, process)
            return process

        early = {index: start(index) for index, part in enumerate(parts) if part.starts_early}
        for index, part in enumerate(parts):
            print(f"{part.name} ... ", end="", flush=True)
            tables_before = read_tables(folder)
            started = time.monotonic()
            deadline += part.seconds
            limit = max(part.seconds, deadline - started)
            code = _exit_code(early.get(index) or start(index), limit)

            tables = read_tables(folder)
            lines = (folder / f"{index}.log").read_text(errors="replace").strip().splitlines()
            result = _result(code, limit, lines, may_be_slow=part.is_baseline and tables != tables_before)
            outcomes.append(Outcome(part, time.monotonic() - started, result, _excerpt(lines)))
            print(f"{result} ({outcomes[-1].seconds:.0f} s)", flush=True)
            report.write_text(_report(heading, parts, outcomes, tables))
    return not any(outcome.failed for outcome in outcomes)


def _start(part: Part, folder: Path, log: Path) -> subprocess.Popen[bytes]:
    variables = os.environ | {FOLDER_VARIABLE: str(folder), "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    with log.open("wb") as output:
        return subprocess.Popen(
            part.command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )


def _exit_code(process: subprocess.Popen[bytes], limit: float) -> int | None:
    """Wait for the process, and end all that it started. Returns None if it ran past the limit."""
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        process.send_signal(signal.SIGABRT)  # Python's fault handler logs where each thread stands
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        return None
    finally:
        _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver never ends
        process.wait(5)


def _result(code: int | None, limit: float, lines: Sequence[str], may_be_slow: bool) -> str:
    if code == 0:
        return "passed"
    if code is None:
        return f"unfinished after {limit:.0f} s" if may_be_slow else f"{FAILED}: not done in {limit:.0f} s"
    if code < 0:
        return f"{FAILED}: killed by {signal.Signals(-code).name}"
    return f"{FAILED}: {lines[-1][:200] if lines else f'exit code {code}'}"


def _excerpt(lines: Sequence[str]) -> str:
    """Take a log's end, or the start of a fault handler's dump, which has the most recent call first."""
    dump = next((at for at, line in enumerate(lines) if line.startswith("Fatal Python error")), None)
    shown = lines[-LOG_LINES:] if dump is None else lines[max(dump - 10, 0) : dump + 2 * LOG_LINES]
    return "\n".join(line[:400] for line in shown)


def _report(heading: str, parts: Sequence[Part], outcomes: Sequence[Outcome], tables: Mapping[str, list[Row]]) -> str:
    failures = [outcome for outcome in outcomes if outcome.failed]
    seconds = sum(outcome.seconds for outcome in outcomes)
    rows: list[Row] = [
        {"part": done.part.name, "seconds": round(done.seconds), "result": done.result} for done in outcomes
    ]
    rows += [{"part": part.name, "result": "not run"} for part in parts[len(outcomes) :]]

    summary = f"{len(outcomes)} of {len(parts)} parts ran, in {seconds:.0f} s, and {len(failures)} failed."
    sections = [heading, summary, _table(rows)]
    sections += [f"## {name}\n\n{_table(own)}" for name, own in tables.items()]
    sections += [f"## Failed: {failure.part.name}\n\n```\n{failure.log}\n```" for failure in failures]
    return "\n\n".join(sections) + "\n"


def _table(rows: Sequence[Row]) -> str:
    """Format a Markdown table. Rows that begin with the same two cells stand together, whichever part gave them."""
    beginnings = [list(row.values())[:2] for row in rows]
    rows = sorted(rows, key=lambda row: beginnings.index(list(row.values())[:2]))
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(column)) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
    return str(value).replace("|", "\\|")
