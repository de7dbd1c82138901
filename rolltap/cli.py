"""The command line: parsing and wiring. Each command imports what it needs, so that the others start fast."""

import asyncio
import io
import os
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rolltap.traces.display import listing, printable, say, transcript, warn
from rolltap.traces.errors import RolltapError

if TYPE_CHECKING:
    from rolltap.traces.reader import TraceReader

app = typer.Typer(help="Train any LLM agent without changing it.", add_completion=False, no_args_is_help=True)
app.pretty_exceptions_enable = False
traces = typer.Typer(help="Inspect a trace folder, live or after a crash.", no_args_is_help=True)
app.add_typer(traces, name="traces")

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A TOML file, or a shipped config: cpu, gpu, smoke.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY.PATH=VALUE]...", help="Override any setting.")]
Folder = Annotated[Path, Argument(metavar="DIR", help="A trace folder.")]
LIVE = Path("runs/live/traces")


@app.command()
def serve(
    model: Annotated[str, Option(help="A model's name on the hub, or its folder.")],
    adapter: Annotated[Path | None, Option(help="A trained LoRA adapter's folder.")] = None,
    engine: Annotated[str | None, Option(help="An outside engine's URL. Without it, the embedded engine.")] = None,
    engine_kind: Annotated[str | None, Option(help="What runs at --engine.", show_default="vllm")] = None,
    host: Annotated[str, Option(help="Any but loopback needs ROLLTAP_ADMIN_KEY set.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free one.")] = 8000,
    traces: Annotated[Path, Option(help="Where calls are recorded.")] = LIVE,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    dtype: Annotated[str, Option(help="auto, float32 or bfloat16.")] = "auto",
    context_window: Annotated[int | None, Option(help="In tokens.", show_default="the model's")] = None,
    family: Annotated[str | None, Option(help="Tool calls as hermes, qwen_xml, llama3 or fallback.")] = None,
) -> None:
    """Run the gateway, and record every call."""
    import uvloop

    from rolltap.gateway.serve import serve
    from rolltap.gateway.settings import GatewaySettings
    from rolltap.traces.settings import validated

    loading = {"device": device, "dtype": dtype, "context_window": context_window, "family": family}
    options = {
        "model": {"name": model, "adapter": adapter} | loading,
        "engine": {"kind": engine_kind or ("vllm" if engine else "embedded"), "url": engine},
        "host": host,
        "port": port,
        "traces": traces,
        "admin_key": os.environ.get("ROLLTAP_ADMIN_KEY") or None,
    }
    line = "serving {} at {}/v1, with {} tool calls; recording to {}"
    settings = validated(GatewaySettings, options, "")
    uvloop.run(serve(settings, lambda url, gateway: say(line.format(model, url, gateway.codec.family, traces))))


@app.command()
def rollout(config: ConfigName, overrides: Overrides = None) -> None:
    """Run and score one step's worth of episodes."""
    from rolltap.trainer import measure
    from rolltap.trainer.config import load_config

    measure.rollout(load_config(config, overrides or ()))


@app.command("eval")
def evaluate(config: ConfigName, overrides: Overrides = None) -> None:
    """Measure a model on the held-out tasks. model.adapter=DIR measures a trained one."""
    from rolltap.trainer import measure
    from rolltap.trainer.config import load_config

    measure.evaluate(load_config(config, overrides or ()))


@app.command()
def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Improve a model with GRPO on its agent's episodes."""
    from rolltap.trainer.config import load_config
    from rolltap.trainer.run import open_run

    settings = load_config(config, overrides or ())
    settings.require_trainable()
    with open_run(settings, "", needs=["train", "heldout"]) as run:
        from rolltap.trainer.loop import train

        train(run)


@app.command()
def verify(
    tasks: Annotated[str, Option(help="A task file, or shell.")],
    samples: Annotated[Path, Option(help="JSON Lines of task_id and completion.")],
    out: Annotated[Path, Option(help="Gets a line for each sample: task_id, reward, evidence.")],
    reward: Annotated[str | None, Option(help="Your reward function, as file.py:name.")] = None,
    sandbox: Annotated[str, Option(help="auto, bubblewrap, landlock or unconfined.")] = "auto",
) -> None:
    """Score ready answers."""
    from rolltap.harness.answers import verify
    from rolltap.harness.tasks.load import TaskSettings
    from rolltap.sandbox.base import SandboxSettings
    from rolltap.traces.settings import validated

    source = validated(TaskSettings, {"source": tasks, "reward": reward}, "--tasks")
    asyncio.run(verify(source, samples, out, validated(SandboxSettings, {"kind": sandbox}, "--sandbox"), say))


@traces.command()
def ls(folder: Folder = LIVE) -> None:
    """List the episodes, oldest first."""
    _show(reader := _reader(folder), listing(reader))


@traces.command()
def show(folder: Folder, episode: Annotated[str | None, Argument(help="An id, or its start.")] = None) -> None:
    """Print an episode's calls and scores: the latest, unless one is named."""
    reader = _reader(folder)
    _show(reader, transcript(reader.find(episode)))


@traces.command()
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


@traces.command()
def export(
    folder: Folder,
    out: Annotated[Path, Option(help="The file to write.")],
    format: Annotated[str, Option(help="samples: one row for each chain.")] = "samples",
) -> None:
    """Write the traces as training data."""
    from rolltap.traces.export import export

    reader = _reader(folder)
    _show(reader, [f"wrote {export(reader, format, out, warn)} rows to {out}"])


def _reader(folder: Path) -> "TraceReader":
    from rolltap.traces.reader import TraceReader

    return TraceReader(folder)


def _show(reader: "TraceReader", lines: Iterable[str]) -> None:
    for line in lines:
        say(line)
    for path, problem in reader.problems.items():
        warn(f"{path}: {problem}")


def _interrupt(_number: int, frame: FrameType | None) -> None:
    """SIGTERM cleans up as Ctrl-C does, even in a background job, which ignores SIGINT."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)


def main() -> None:
    signal.signal(signal.SIGTERM, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text may not fit the terminal's encoding
    # By default torch's idle threads spin 30 times as long, on cores that sandboxes and other programs need.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    try:
        app(prog_name="rolltap")
    except (RolltapError, OSError) as error:
        sys.exit(printable(f"error: {' '.join(str(error).split())}"))
