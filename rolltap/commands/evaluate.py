"""`rolltap rollout` and `rolltap eval`."""

import shutil
from typing import Annotated

from typer import Argument, Option

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A TOML file, or a shipped config, such as cpu or gpu.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY.PATH=VALUE]...", help="Override any setting.")]


def rollout(config: ConfigName, overrides: Overrides = None) -> None:
    """Run and score one step's worth of episodes."""
    from rolltap.orchestrator import evaluation
    from rolltap.orchestrator.config import load_config

    evaluation.rollout(load_config(config, overrides or ()))


def evaluate(
    config: Annotated[
        str,
        Argument(
            metavar="CONFIG|RUN",
            help="A TOML file or a shipped config. Or a run's folder, such as runs/cpu or runs/cpu@validation:0.",
        ),
    ],
    overrides: Overrides = None,
    samples: Annotated[int, Option(min=1, metavar="N", help="Episodes of each task, for pass@1 to pass@N.")] = 1,
    against: Annotated[
        str | None,
        Option(metavar="DIR|base|RUN", help="Compare with this adapter or whole model, no adapter, or another run."),
    ] = None,
    by: Annotated[list[str] | None, Option(metavar="FIELD", help="Compare by this field of the tasks.")] = None,
    task: Annotated[str | None, Option(metavar="ID", help="Of a run, show a task's two episodes side by side.")] = None,
) -> None:
    """Measure a model on the held-out tasks, or show what a run changed. model.adapter=DIR measures a trained one."""
    from rolltap.traces.comparison.stored import source_of, stored_lines

    run = source_of(config) if "/" in config else None  # a bare name is a shipped config's, even beside its run
    if run:
        if overrides or samples > 1:
            raise RolltapError(f"{config} is a run, which is only read. Settings and --samples need a config.")
        other = None if against is None else source_of(against)
        if against is not None and not other:
            raise RolltapError(f"--against: {against} is not a run's folder, and a run is compared only with a run")
        width = shutil.get_terminal_size().columns
        say("\n".join(stored_lines(run, other, by or (), task, width)))
        return

    if task is not None:
        raise RolltapError("--task: it reads a run. Give the run's folder in place of the config.")
    if by and against is None:
        raise RolltapError("--by: it compares two checkpoints. Name the other with --against.")
    from rolltap.orchestrator import evaluation
    from rolltap.orchestrator.config import load_config

    evaluation.evaluate(load_config(config, overrides or ()), samples, against, fields=by or ())
