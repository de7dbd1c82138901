"""`rolltap traces`: the commands that look after a folder."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rolltap.commands.filters import filtered
from rolltap.commands.traces import LIVE, Folder, Json, app, opened
from rolltap.traces.display import counted, say, say_json, warn
from rolltap.traces.errors import RolltapError
from rolltap.traces.filters import Filter

__all__ = ["app", "prune_chosen"]

Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would go.")]


@app.command()
def check(folder: Folder = LIVE, json: Json = False) -> None:
    """Check every file and call, and exit with 1 if any is damaged."""
    from rolltap.traces.check import check
    from rolltap.traces.reader import TraceReader

    result = check(TraceReader(folder))
    total = f"{result.episodes} episodes, {result.calls} calls, {len(result.problems)} problems"
    say_json(result) if json else say("\n".join([*result.problems, total]))
    raise typer.Exit(bool(result.problems))


@app.command()
def compact(folder: Folder = LIVE, json: Json = False) -> None:
    """Merge small Parquet files, and finish what a crash cut short. Gateways and readers may go on meanwhile."""
    from rolltap.traces.compact import Compactor
    from rolltap.traces.delete import finish_deleting
    from rolltap.traces.reader import trace_folder
    from rolltap.traces.roll import roll_journals

    compactor = Compactor(folder := trace_folder(folder))
    roll_journals(folder)
    problems, before = finish_deleting(folder), compactor.count_files()
    compactor.compact()
    after = compactor.count_files()
    say_json({"before": before, "after": after}) if json else say(f"{before} files before, {after} after")
    for path, problem in (problems | compactor.problems).items():
        warn(f"{path} is left alone: {problem}")


@app.command()
@filtered
def prune(chosen: Filter, folder: Folder, yes: Yes = False, dry_run: DryRun = False, json: Json = False) -> None:
    """Delete the episodes that the filters choose, whole. Gateways and readers may go on meanwhile."""
    prune_chosen(chosen, folder, yes, dry_run, json)


def prune_chosen(chosen: Filter, folder: Path, yes: bool, dry_run: bool = False, json: bool = False) -> None:
    from rolltap.traces.delete import delete_episodes
    from rolltap.traces.prune import choose

    if chosen == Filter():
        raise RolltapError("prune needs a filter, such as --older-than 30d or --episode ID")
    with opened(folder, chosen) as dataset:
        going, calls, spared = choose(dataset, chosen)
        what, problems = f"{counted(len(going), 'episode')}, with {counted(calls, 'call')}", {}
        if unknown := set(chosen.episode or ()) - set(going):
            raise RolltapError(f"nothing is deleted: {folder} has no episode {min(unknown)!r} that meets the filters")
        if spared:
            warn(f"{len(spared):,} are spared, since they may still be running or being scored")
        if going and not (dry_run or yes):
            if not sys.stdin.isatty():
                raise RolltapError(f"this would delete {what}, for good. Add --yes")
            typer.confirm(f"Delete {what}, for good?", abort=True, err=True)
        if not dry_run:
            problems = delete_episodes(dataset.folder, going, lambda: warn("waiting for a gateway to roll its journal"))
            dataset.problems.update(problems)
        result: dict[str, object] = {"deleted": not dry_run, "episode_ids": going, "calls": calls, "spared": spared}
        result["may_remain_in"] = list(problems)
        say_json(result) if json else say(f"{'would delete' if dry_run else 'deleted'} {what}")
        raise typer.Exit(bool(problems))
