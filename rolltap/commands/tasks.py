"""The commands that work on tasks: `rollout`, `eval`, `train` and `verify`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rolltap.traces.display import say

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A TOML file, or a shipped config: cpu, gpu, smoke.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY.PATH=VALUE]...", help="Override any setting.")]


def rollout(config: ConfigName, overrides: Overrides = None) -> None:
    """Run and score one step's worth of episodes."""
    from rolltap.trainer import measure
    from rolltap.trainer.config import load_config

    measure.rollout(load_config(config, overrides or ()))


def evaluate(config: ConfigName, overrides: Overrides = None) -> None:
    """Measure a model on the held-out tasks. model.adapter=DIR measures a trained one."""
    from rolltap.trainer import measure
    from rolltap.trainer.config import load_config

    measure.evaluate(load_config(config, overrides or ()))


def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Improve a model with GRPO on its agent's episodes."""
    from rolltap.trainer.config import load_config
    from rolltap.trainer.run import open_run

    settings = load_config(config, overrides or ())
    settings.require_trainable()
    with open_run(settings, "", needs=["train", "heldout"], trains=True) as run:
        from rolltap.trainer.loop import train

        train(run)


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
