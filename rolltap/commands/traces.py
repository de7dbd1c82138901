"""`rolltap traces`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rolltap.traces.display import listing, say, transcript, warn

if TYPE_CHECKING:
    from rolltap.traces.reader import TraceReader

app = typer.Typer(help="Inspect a trace folder, live or after a crash.", no_args_is_help=True)

Folder = Annotated[Path, Argument(metavar="DIR", help="A trace folder.")]
LIVE = Path("runs/live/traces")


@app.command()
def ls(folder: Folder = LIVE) -> None:
    """List the episodes, oldest first."""
    _show(reader := _reader(folder), listing(reader))


@app.command()
def show(folder: Folder, episode: Annotated[str | None, Argument(help="An id, or its start.")] = None) -> None:
    """Print an episode's calls and scores: the latest, unless one is named."""
    reader = _reader(folder)
    _show(reader, transcript(reader.find(episode)))


@app.command()
def check(folder: Folder = LIVE) -> None:
    """Check every file and call, and exit with 1 if any is damaged."""
    from rolltap.traces.check import check

    result = check(_reader(folder))
    say(
        "\n".join(
            [*result.problems, f"{result.episodes} episodes, {result.calls} calls, {len(result.problems)} problems"]
        )
    )
    raise typer.Exit(bool(result.problems))


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, Option(help="The file to write.")],
    format: Annotated[str, Option(help="samples: one row for each chain.")] = "samples",
) -> None:
    """Write the traces as training data."""
    from rolltap.traces.export import export

    reader = _reader(folder)
    _show(reader, [f"wrote {export(reader, format, out, warn)} rows to {out}"])


@app.command()
def compact(folder: Folder = LIVE) -> None:
    """Merge small Parquet files. Gateways and readers may go on meanwhile."""
    from rolltap.traces.compact import Compactor
    from rolltap.traces.roll import roll_journals

    compactor = Compactor(_reader(folder).folder)
    roll_journals(folder)
    before = compactor.count_files()
    compactor.compact()
    say(f"{before} files before, {compactor.count_files()} after")
    for path, problem in compactor.problems.items():
        warn(f"{path} is left alone: {problem}")


def _reader(folder: Path) -> "TraceReader":
    from rolltap.traces.reader import TraceReader

    return TraceReader(folder)


def _show(reader: "TraceReader", lines: Iterable[str]) -> None:
    for line in lines:
        say(line)
    for path, problem in reader.problems.items():
        warn(f"{path}: {problem}")
