"""`rolltap traces`: the commands that look after a folder."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from rolltap.commands.filters import filtered
from rolltap.commands.traces import LIVE, Folder, Json, app, opened, say_result
from rolltap.core.errors import RolltapError
from rolltap.core.terminal import counted, grid, say, say_json, warn
from rolltap.traces.query.filters import Filter

if TYPE_CHECKING:
    from rolltap.traces.query.prune import Choice

__all__ = ["app", "prune_chosen"]

Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would go.")]

LISTED = 20  # episodes, before the question. A dry run lists them all


@app.command()
def check(folder: Folder = LIVE, json: Json = False) -> None:
    """Check every file and call, and exit with 1 if any is damaged."""
    from rolltap.traces.store.check import check
    from rolltap.traces.store.index import Index
    from rolltap.traces.store.reader import TraceReader, trace_folder

    result = check(TraceReader(folder, Index(trace_folder(folder))))
    total = f"{result.episodes} episodes, {result.calls} calls, {len(result.problems)} problems"
    say_result(result, [*result.problems, total], json)
    raise typer.Exit(bool(result.problems))


@app.command()
def compact(folder: Folder = LIVE, json: Json = False) -> None:
    """Merge small Parquet files, and finish what a crash cut short. Gateways and readers may keep running."""
    from rolltap.traces.store.compact import Compactor
    from rolltap.traces.store.delete import finish_deleting
    from rolltap.traces.store.journal_to_parquet import roll_journals
    from rolltap.traces.store.reader import trace_folder

    folder = trace_folder(folder)
    compactor = Compactor(folder)
    roll_journals(folder)
    problems = finish_deleting(folder)
    before = compactor.count_files()
    compactor.compact()
    after = compactor.count_files()
    say_result({"before": before, "after": after}, [f"{before} files before, {after} after"], json)
    for path, problem in (problems | compactor.problems).items():
        warn(f"{path} is left alone: {problem}")


@app.command()
@filtered
def prune(chosen: Filter, folder: Folder, yes: Yes = False, dry_run: DryRun = False, json: Json = False) -> None:
    """Delete the episodes that the filters choose, whole. It first shows them, and asks."""
    prune_chosen(chosen, folder, yes, dry_run, json)


def prune_chosen(chosen: Filter, folder: Path, yes: bool, dry_run: bool = False, json: bool = False) -> None:
    from rolltap.traces.query.prune import choose
    from rolltap.traces.store.delete import delete_episodes

    if chosen in (Filter(), Filter(evaluation="include")):
        raise RolltapError("prune needs a filter, such as --older-than 30d or --episode ID")
    with opened(folder, chosen) as dataset:
        choice = choose(dataset, chosen)
        unknown = set(chosen.episode or ()) - set(choice.episode_ids)
        if unknown:
            raise RolltapError(f"nothing is deleted: {folder} has no episode {min(unknown)!r} that meets the filters")
        if choice.busy:
            warn(f"{len(choice.busy):,} are spared, since they may still be running or being scored")
        if choice.rows and not (dry_run or yes):
            _confirm(choice)
            dataset.prepare(chosen)  # a gateway may have written while the question stood
            choice = choose(dataset, chosen).among(choice)
        problems: dict[Path, str] = {}
        if not dry_run:
            waiting = partial(warn, "waiting for a gateway to roll its journal")
            problems = delete_episodes(dataset.folder, choice.episode_ids, waiting)
            dataset.problems.update(problems)
        if json:
            going = {"episode_ids": choice.episode_ids, "calls": choice.calls, "spared": choice.busy}
            say_json({"deleted": not dry_run, **going, "may_remain_in": list(problems)})
        elif dry_run:
            say("\n".join([f"would delete {_amount(choice)}", *_listing(choice, limit=None)]))
        else:
            say(f"deleted {_amount(choice)}")
        raise typer.Exit(bool(problems))


def _confirm(choice: "Choice") -> None:
    print("to delete:", *_listing(choice, limit=LISTED), sep="\n", file=sys.stderr, flush=True)
    if not sys.stdin.isatty():
        raise RolltapError(f"this would delete {_amount(choice)}, for good. Add --yes")
    typer.confirm(f"Delete {_amount(choice)}, for good?", abort=True, err=True)


def _amount(choice: "Choice") -> str:
    return f"{counted(len(choice.rows), 'episode')}, with {counted(choice.calls, 'call')}"


def _listing(choice: "Choice", limit: int | None) -> Iterator[str]:
    from rolltap.traces.query.prune import SHOWN

    rows = choice.rows[:limit]
    if rows:
        yield from grid(SHOWN, ([row[name] for name in SHOWN] for row in rows))
    if len(rows) < len(choice.rows):
        yield f"and {len(choice.rows) - len(rows):,} more. --dry-run lists them all"
