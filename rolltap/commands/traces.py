"""`rolltap traces`: the commands that read."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rolltap.commands.filters import filtered
from rolltap.core.errors import RolltapError
from rolltap.core.terminal import grid, say, say_json, warn
from rolltap.traces.query.filters import Filter
from rolltap.traces.query.transcript import listing, transcript

if TYPE_CHECKING:
    from rolltap.traces.failures.judge import Judge
    from rolltap.traces.query.dataset import Dataset

app = typer.Typer(help="Inspect a trace folder, live or after a crash.", no_args_is_help=True)

Folder = Annotated[Path, Argument(metavar="DIR", help="A trace folder, or a run's.")]
Json = Annotated[bool, Option("--json", help="Print JSON: an object on each line.")]
LIVE = Path("runs/live/traces")


def say_result(result: object, lines: Iterable[str], json: bool) -> None:
    """Print a command's result: as JSON, or as these lines."""
    if json:
        say_json(result)
    else:
        say("\n".join(lines))


@contextmanager
def opened(folder: Path, chosen: Filter | None = None) -> Iterator["Dataset"]:
    from rolltap.traces.query.dataset import Dataset

    with Dataset(folder) as dataset:
        try:
            if chosen:
                dataset.prepare(chosen)
            yield dataset
        finally:
            for path, problem in dataset.problems.items():
                warn(f"{path}: {problem}")


@app.command()
@filtered
def ls(chosen: Filter, folder: Folder = LIVE, json: Json = False) -> None:
    """List the episodes, oldest first."""
    from rolltap.traces.store.parquet import records

    with opened(folder, chosen) as dataset:
        if json:
            say_json(*records(dataset.summary(chosen)))
        else:
            for line in listing(dataset.traces(chosen), chosen.search):
                say(line)


@app.command()
def show(
    folder: Folder, episode: Annotated[str | None, Argument(help="An id, or its start.")] = None, json: Json = False
) -> None:
    """Print an episode's calls and scores, and why it failed: the latest, unless one is named."""
    from msgspec.structs import asdict

    from rolltap.traces.failures.rules import failures
    from rolltap.traces.rewards import reward

    with opened(folder, Filter()) as dataset:
        trace = dataset.find(episode)
        if json:
            say_json(asdict(trace) | {"reward": reward(trace), "failures": failures(trace)})
        else:
            say("\n".join(transcript(trace, failures(trace))))


@app.command()
@filtered
def stats(chosen: Filter, folder: Folder = LIVE, json: Json = False) -> None:
    """Count episodes, calls, tokens, rewards and findings."""
    from rolltap.traces.query.totals import stats, stats_lines

    with opened(folder, chosen) as dataset:
        figures = stats(dataset, chosen)
        say_result(figures, stats_lines(figures), json)


@app.command()
def sql(
    folder: Folder,
    query: Annotated[str, Argument(help="DuckDB's SQL. It sees the tables by their folders' names, and summary.")],
    json: Json = False,
) -> None:
    """Query the latest rows of the tables."""
    from rolltap.traces.query.sql import plain_rows, run_sql

    with opened(folder) as dataset:
        names, rows = plain_rows(run_sql(dataset, query))
        if json:
            for row in rows:
                say_json(dict(zip(names, row, strict=True)))
        elif names:
            say("\n".join(grid(names, rows)))


@app.command()
@filtered
def follow(
    chosen: Filter,
    folder: Folder = LIVE,
    last: Annotated[int, Option(min=0, help="How many earlier episodes to start with.")] = 10,
    json: Json = False,
) -> None:
    """Print each episode as it is scored, or gains a call, until Ctrl-C."""
    from rolltap.traces.query.follow import follow

    with opened(folder) as dataset, suppress(KeyboardInterrupt):
        looks = follow(dataset, chosen, last)
        if json:
            for rows in looks:
                say_json(*rows)
        else:
            keys = (row["episode_id"] for rows in looks for row in rows)
            for line in listing(trace for key in keys for trace in dataset.reader.read([key])):
                say(line)


@app.command()
@filtered
def failures(
    chosen: Filter,
    folder: Folder = LIVE,
    examples: Annotated[int, Option(min=0, help="How many of each group to show.")] = 1,
    judge_model: Annotated[str | None, Option(help="A model to refine the rules. With no URL, a LiteLLM name.")] = None,
    judge_url: Annotated[str | None, Option(help="Its OpenAI-compatible base URL.")] = None,
    judge_key_variable: Annotated[str | None, Option(help="The environment variable that holds its key.")] = None,
    judge_episodes: Annotated[int, Option(min=1, help="The most to ask it about, newest first.")] = 200,
    json: Json = False,
) -> None:
    """Group the failed episodes by what they have in common, and give success by the length of the task."""
    from rolltap.traces.failures.report import breakdown, breakdown_lines, failed_episodes, judged

    judge = _judge(judge_model, judge_url, judge_key_variable)
    with opened(folder) as dataset:
        found = failed_episodes(dataset, chosen)
        asked, errors = asyncio.run(judged(dataset, found, judge, judge_episodes)) if judge else (0, None)
        report = breakdown(dataset, chosen, found) | {"judged": asked - (errors.total() if errors else 0)}
        if json:
            say_json(report)
        else:
            say("\n".join(breakdown_lines(report, examples)))
        if errors:
            warn(f"{errors.total()} of {asked} keep the rules' kind. Most often: {errors.most_common(1)[0][0]}")
            raise typer.Exit(errors.total() == asked)


def _judge(model: str | None, url: str | None, key_variable: str | None) -> "Judge | None":
    if model is None:
        if url or key_variable:
            raise RolltapError("a judge needs --judge-model")
        return None
    from rolltap.verifiers.graders.endpoints import plain_judge

    return plain_judge(model, url, key_variable)


@app.command()
@filtered
def export(
    chosen: Filter,
    folder: Folder,
    out: Annotated[Path, Option(help="The file to write. Text may end in .gz.")],
    format: Annotated[str, Option(help="samples, sft, dpo, atif, otel or csv.")] = "samples",
    mask: Annotated[bool, Option("--mask", help="Mask keys and passwords, and leave token ids out.")] = False,
    secret: Annotated[list[str] | None, Option(metavar="REGEX", help="Mask this too. It may be repeated.")] = None,
    json: Json = False,
) -> None:
    """Write the episodes for a trainer or another tool, and exit with 1 if some could not be read."""
    from rolltap.traces.exports.base import Export
    from rolltap.traces.exports.formats import FORMATS, write_export
    from rolltap.traces.exports.masking import Masker

    masker = Masker(secret or ()) if mask or secret else None
    with opened(folder) as dataset:
        done = Export(dataset, chosen, masker)
        warnings = write_export(done, format, out)
        masked = f", with {masker.count:,} secrets masked" if masker else ""
        result = {"rows": done.rows, "out": str(out), "masked": masker and masker.count, "warnings": warnings}
        say_result(result, [f"wrote {done.rows:,} {FORMATS[format].unit} to {out}{masked}"], json)
        for warning in warnings:
            warn(warning)
        if not done.is_complete:
            raise RolltapError(f"{out} is incomplete: part of {folder} cannot be read, as the warnings say")
