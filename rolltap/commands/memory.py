"""`rolltap memory`."""

import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from rolltap.commands.run import DEFAULT_GATEWAY
from rolltap.commands.traces import LIVE, Json, say_result
from rolltap.commands.traces_admin import DryRun, Yes, prune_chosen
from rolltap.core.errors import RolltapError
from rolltap.core.terminal import counted, grid, say, say_json, warn
from rolltap.memory.consolidation.passages import shortened
from rolltap.memory.types import Erased, Record, View, checked_namespace, checked_text
from rolltap.traces.query.filters import Filter
from rolltap.traces.types import Role

if TYPE_CHECKING:
    from rolltap.memory.api import Memory

app = typer.Typer(help="Read and change a memory file, even while a gateway serves it.", no_args_is_help=True)

File = Annotated[Path, Argument(metavar="FILE", help="A memory file.")]
Namespace = Annotated[str, Argument(metavar="NAMESPACE")]
Text = Annotated[str, Argument(metavar="TEXT")]
Id = Annotated[int, Argument(metavar="ID", min=1, max=2**62, help="A record's.")]
At = Annotated[str | None, Option(help="When it was said, as in 2026-03-01.", show_default="now")]
JudgeUrl = Annotated[str | None, Option(help="A chat endpoint that judges in the entailment model's place.")]
JudgeModel = Annotated[str | None, Option(help="With --judge-url: its model.")]


def _opened(file: Path, url: str | None = None, model: str | None = None, create: bool = False) -> "Memory":
    from rolltap.memory.api import Memory

    if not (create or file.exists()):
        raise RolltapError(f"{file} does not exist")
    return Memory(file, judge_url=url, judge_model=model)


def _show(records: Sequence[Record], json: bool) -> None:
    def row(record: Record) -> list[object]:
        state = "shelved" if record.shelved else "merged" if record.merged else record.state
        text = record.text + (f" (corrected: {record.correction})" if record.correction else "")
        return [record.id, record.at.date(), state, record.kind, record.role, text]

    if json:
        say_json(*records)
    else:
        say("\n".join(grid(["id", "at", "state", "kind", "role", "text"], map(row, records))))


@app.command()
def write(
    file: File,
    namespace: Namespace,
    text: Text,
    role: Annotated[Role, Option(help="Who said it.")] = "user",
    at: At = None,
    expires: Annotated[str | None, Option(help="When it is to be erased.", show_default="never")] = None,
    json: Json = False,
) -> None:
    """Store one record."""
    checked_namespace(namespace)
    checked_text(text, "text")  # before a file is made
    with _opened(file, create=True) as memory:
        _show([memory.write(namespace, text, role, at, expires)], json)


@app.command()
def search(
    file: File,
    namespace: Namespace,
    query: Annotated[str, Argument(metavar="QUERY")],
    k: Annotated[int, Option("-k", "--k", help="How many records.")] = 5,
    view: Annotated[View | None, Option(help="Which time to put first.", show_default="as the query asks")] = None,
    judge_url: JudgeUrl = None,
    judge_model: JudgeModel = None,
    json: Json = False,
) -> None:
    """Find records, best first."""
    with _opened(file, judge_url, judge_model) as memory:
        _show(memory.search(namespace, query, k, view), json)


@app.command()
def ls(
    file: File, namespace: Annotated[str | None, Argument(metavar="[NAMESPACE]")] = None, json: Json = False
) -> None:
    """List the namespaces, or one's records."""
    with _opened(file) as memory:
        if namespace is not None:
            return _show(memory.records(namespace), json)
        for name in memory.namespaces():
            say_result({"namespace": name}, [name], json)


@app.command()
def update(
    file: File,
    namespace: Namespace,
    record: Id,
    text: Text,
    at: At = None,
    expires: Annotated[str | None, Option(help="When it is to be erased.", show_default="as the old one")] = None,
    json: Json = False,
) -> None:
    """Store a record that supersedes this one."""
    with _opened(file) as memory:
        _show([memory.update(namespace, record, text, at, expires)], json)


@app.command()
def restore(file: File, namespace: Namespace, record: Id, json: Json = False) -> None:
    """Make a shelved or superseded record current again."""
    with _opened(file) as memory:
        _show([memory.restore(namespace, record)], json)


@app.command()
def dream(file: File, namespace: Namespace, json: Json = False) -> None:
    """Turn all that is waiting into records, now."""
    with _opened(file) as memory:
        steps = memory.dream(namespace)
    say_result({"steps": steps}, [counted(steps, "step")], json)


@app.command()
def forget(
    file: File,
    namespace: Namespace,
    ids: Annotated[list[int] | None, Option("--id", min=1, max=2**62, help="A record; repeat it for several.")] = None,
    text: Annotated[str | None, Option(help="All that holds these whole words, in either case.")] = None,
    everything: Annotated[bool, Option("--all", help="The whole namespace.")] = False,
    traces: Annotated[Path | None, Option(help="Where to look for the text too.", show_default=str(LIVE))] = None,
    delete_traces: Annotated[bool, Option("--delete-traces", help="Delete the episodes that hold it too.")] = False,
    yes: Yes = False,
    dry_run: DryRun = False,
) -> None:
    """Erase for good, with all that was made of it, and offer to delete the traced episodes that hold it.

    With --text, it first shows what will go, and asks.
    """
    from rolltap.memory.api import has_namespace
    from rolltap.memory.store.forget_in_traces import episodes_holding
    from rolltap.traces.store.reader import trace_folder

    folder = trace_folder(traces or LIVE) if traces or delete_traces or LIVE.is_dir() else None

    def episodes_of(erased: Erased) -> Sequence[str]:
        if not folder:
            return erased.episode_ids
        traced = episodes_holding(folder, namespace, erased, text)
        for path, problem in traced.unreadable.items():
            warn(f"{path} was not searched whole, and may hold it too: {problem}")
        return traced.episode_ids

    with _opened(file) as memory:
        if not has_namespace(memory, namespace):  # after a typing error, the search below would find others' episodes
            raise RolltapError(f"{file} has no namespace {namespace}")
        erase = partial(memory.forget, namespace, ids=ids or (), text=text, everything=everything)
        planned = erase(dry_run=True)
        held = episodes_of(planned)  # before erasing, so that a search that fails can be run again
        going = held if delete_traces else ()
        if text or dry_run:
            _show_plan(planned, going)
        if dry_run:
            return
        if text and not yes and (planned.records or planned.events or going):
            _confirm_plan(planned, replan=partial(erase, dry_run=True))
        erased = erase()
    say(f"erased {_amount(erased)}")
    if erased != planned:  # a gateway wrote meanwhile
        held = episodes_of(erased)
    if not held:
        return
    say(f"the traces of {counted(len(held), 'episode')} still hold it")
    may_ask = sys.stdin.isatty() and not yes
    if folder and (delete_traces or (may_ask and typer.confirm("Delete them too, for good?", err=True))):
        return prune_chosen(Filter(episode=tuple(held)), folder, yes=True)
    named = (f"--episode={key}" for key in held)
    say("to delete them: " + shlex.join(["rolltap", "traces", "prune", str(folder or "DIR"), *named]))


def _amount(erased: Erased) -> str:
    return f"{counted(len(erased.records), 'record')} and {counted(erased.events, 'event')}"


def _show_plan(planned: Erased, episode_ids: Sequence[str]) -> None:
    say(f"to erase: {_amount(planned)}")
    for text in planned.texts:
        say(f"  record: {shortened(text, 200)}")
    for text in planned.messages:
        say(f"  event: {shortened(text, 200)}")
    for episode_id in episode_ids:
        say(f"  traced episode: {episode_id}")


def _confirm_plan(planned: Erased, replan: Callable[[], Erased]) -> None:
    """Ask the user, and make sure that what was shown is still all that would go."""
    if not sys.stdin.isatty():
        raise RolltapError("nothing is erased: there is no terminal to ask on. To erase what is listed, add --yes")
    typer.confirm("Erase these, for good?", abort=True, err=True)
    if replan() != planned:
        raise RolltapError("nothing is erased: the memory changed after that list was shown. Run the command again")


@app.command()
def bench(
    url: Annotated[
        str, Option(help="Any OpenAI-compatible base URL. Its key is read from ROLLTAP_MEMORY_READER_KEY.")
    ] = f"{DEFAULT_GATEWAY}/v1",
    model: Annotated[str, Option(help="The model that reads the prompts there.")] = "reader",
    part: Annotated[Literal["facts", "controller", "bottleneck", "all"], Option(help="What to measure.")] = "facts",
    cases: Annotated[
        list[Path] | None, Option(help="Your own cases, or a file of LoCoMo or LongMemEval, for facts. Repeat it.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Take only so many histories, for facts.")] = None,
    answers: Annotated[
        int | None, Option(min=0, help="Have the reader answer only so many questions. 0 needs no reader.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, max=256, help="Requests in flight.")] = 8,
    judge_url: JudgeUrl = None,
    judge_model: JudgeModel = None,
    out: Annotated[Path | None, Option(help="Write the figures here too, as JSON.")] = None,
) -> None:
    """Compare no memory, the full history, plain search and rolltap, on any endpoint."""
    from rolltap.memory.bench.run import run

    run(
        url=url,
        model=model,
        part=part,
        cases=cases or [],
        limit=limit,
        answers=answers,
        concurrency=concurrency,
        options={"judge_url": judge_url, "judge_model": judge_model},
        out=out,
    )
