"""`rolltap rollout` and `rolltap eval`."""

from typing import Annotated

from typer import Argument, Option

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A TOML file, or a shipped config, such as cpu or gpu.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY.PATH=VALUE]...", help="Override any setting.")]


def rollout(config: ConfigName, overrides: Overrides = None) -> None:
    """Run and score one step's worth of episodes."""
    from rolltap.orchestrator import evaluation
    from rolltap.orchestrator.config import load_config

    evaluation.rollout(load_config(config, overrides or ()))


def evaluate(
    config: ConfigName,
    overrides: Overrides = None,
    samples: Annotated[int, Option(min=1, metavar="N", help="Episodes of each task, for pass@1 to pass@N.")] = 1,
    against: Annotated[
        str | None, Option(metavar="DIR|base", help="Compare with this adapter or whole model, or with no adapter.")
    ] = None,
) -> None:
    """Measure a model on the held-out tasks. model.adapter=DIR measures a trained one."""
    from rolltap.orchestrator import evaluation
    from rolltap.orchestrator.config import load_config

    evaluation.evaluate(load_config(config, overrides or ()), samples, against)
