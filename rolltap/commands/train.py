"""`rolltap train`."""

from typing import Annotated

from typer import Option

from rolltap.commands.evaluate import ConfigName, Overrides


def train(
    config: ConfigName,
    overrides: Overrides = None,
    fresh: Annotated[bool, Option("--fresh", help="Start again, even if an unfinished run could go on.")] = False,
) -> None:
    """Improve a model with GRPO on its agent's episodes. After a crash, the same command goes on from the last step."""
    from rolltap.orchestrator.config import load_config
    from rolltap.orchestrator.run import Given
    from rolltap.trainer.api import run_training

    run_training(load_config(config, overrides or ()), Given(), fresh)
