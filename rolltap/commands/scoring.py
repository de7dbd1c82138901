"""The commands that score without running an agent: `verify`, `rescore` and `tasks check`."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from rolltap.commands.evaluate import Overrides
from rolltap.core.terminal import say

if TYPE_CHECKING:
    from rolltap.harness.offline.settings import ScoringSettings

Tasks = Annotated[str | None, Option(help="A task file, a Harbor folder, hf:owner/name, or a family such as shell.")]
Config = Annotated[str | None, Option(help="A run's config, for its tasks and sandbox sections.")]
Reward = Annotated[str | None, Option(help="Your reward function, as file.py:name.")]
SandboxKind = Annotated[str | None, Option(help="auto, bubblewrap, landlock or unconfined.")]

app = Typer(help="Work with task sets.", no_args_is_help=True)


def _settings(
    tasks: str | None, config: str | None, reward: str | None, sandbox: str | None, overrides: list[str] | None
) -> "ScoringSettings":
    from rolltap.harness.offline.settings import scoring_settings

    flags = {"tasks.source": tasks, "tasks.reward": reward, "sandbox.kind": sandbox}
    return scoring_settings(config, overrides or (), flags)


def verify(
    samples: Annotated[Path, Option(help="JSON Lines of task_id and completion.")],
    out: Annotated[Path, Option(help="Gets a line for each sample, with task_id, reward and evidence.")],
    tasks: Tasks = None,
    config: Config = None,
    reward: Reward = None,
    sandbox: SandboxKind = None,
    overrides: Overrides = None,
) -> None:
    """Score ready answers."""
    from rolltap.harness.offline.verify import verify

    settings = _settings(tasks, config, reward, sandbox, overrides)
    asyncio.run(verify(settings, samples, out, say))


def rescore(
    folder: Annotated[Path, Argument(metavar="DIR", help="A trace folder.")],
    tasks: Tasks = None,
    config: Config = None,
    reward: Reward = None,
    sandbox: SandboxKind = None,
    by_id: Annotated[bool, Option("--by-id", help="Find each episode's task by its id, not by its content.")] = False,
    overrides: Overrides = None,
) -> None:
    """Score stored episodes again, with these tasks' verifiers."""
    from rolltap.harness.offline.rescore import rescore

    settings = _settings(tasks, config, reward, sandbox, overrides)
    if not asyncio.run(rescore(settings, folder, say, by_id=by_id)):
        raise Exit(1)


@app.command()
def check(
    tasks: Tasks = None,
    config: Config = None,
    reward: Reward = None,
    sandbox: SandboxKind = None,
    cheats: Annotated[int, Option(min=0, help="On how many tasks to try the known cheats.")] = 10,
    repeats: Annotated[int, Option(min=2, help="How often to score each solution, and doing nothing.")] = 2,
    overrides: Overrides = None,
) -> None:
    """Prove that solutions pass, that doing nothing and the known cheats fail, and that results repeat."""
    from rolltap.harness.offline.task_check import check_tasks

    settings = _settings(tasks, config, reward, sandbox, overrides)
    if not asyncio.run(check_tasks(settings, cheats, repeats, say)):
        raise Exit(1)
