"""The command line's entry point."""

import io
import os
import signal
import sys
import threading
from types import FrameType
from typing import Annotated

import typer

from rolltap.commands import (
    confess,
    doctor,
    evaluate,
    experiments,
    learn,
    memory,
    merge,
    run,
    scoring,
    serve,
    service,
    traces_admin,
    train,
    view,
)
from rolltap.core.errors import RolltapError
from rolltap.core.garbage import collect_less_often
from rolltap.core.terminal import printable

app = typer.Typer(add_completion=False, no_args_is_help=True)
app.pretty_exceptions_enable = False
app.command()(serve.serve)
app.command(context_settings=run.CONTEXT)(run.run)
app.command()(evaluate.rollout)
app.command("eval")(evaluate.evaluate)
app.command()(train.train)
app.command()(learn.learn)
app.command()(learn.rollback)
app.command()(experiments.ablate)
app.command()(experiments.evolve)
app.command()(experiments.edits)
app.command()(experiments.probe)
app.command()(merge.merge)
app.command()(service.service)
app.command()(scoring.verify)
app.command()(scoring.rescore)
app.command()(confess.confess)
app.command()(view.view)
app.command()(doctor.doctor)
app.add_typer(scoring.app, name="tasks")
app.add_typer(traces_admin.app, name="traces")
app.add_typer(memory.app, name="memory")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rolltap {version('rolltap')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train any LLM agent without changing it."""


def _interrupt(_number: int, frame: FrameType | None) -> None:
    """SIGTERM and SIGHUP clean up as Ctrl-C does, even in a background job, which ignores SIGINT."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)


def _on_ignored_error(ignored: "sys.UnraisableHookArgs") -> None:
    """Interrupt again if Ctrl-C fell inside a finaliser, where Python ignores it. Otherwise the command would go on."""
    if ignored.exc_type is KeyboardInterrupt:
        again = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM))
        again.daemon = True
        again.start()
    else:
        sys.__unraisablehook__(ignored)


def main() -> None:
    collect_less_often()
    signal.signal(signal.SIGTERM, _interrupt)
    sys.unraisablehook = _on_ignored_error
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text may not fit the terminal's encoding
    # By default torch's idle threads spin 30 times as long, on cores that sandboxes and other programs need.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    try:
        app(prog_name="rolltap")
    except (RolltapError, OSError) as error:
        sys.exit(printable(f"error: {' '.join(str(error).split())}"))
