"""`rolltap train`."""

import os
from contextlib import ExitStack
from typing import Annotated

from typer import Option

from rolltap.commands.tasks import ConfigName, Overrides


def train(
    config: ConfigName,
    overrides: Overrides = None,
    fresh: Annotated[bool, Option("--fresh", help="Start again, even if an unfinished run could go on.")] = False,
) -> None:
    """Improve a model with GRPO on its agent's episodes. After a crash, the same command goes on from the last step."""
    from rolltap.trainer.config import load_config
    from rolltap.trainer.run import open_run

    settings = load_config(config, overrides or ())
    settings.require_trainable()
    with ExitStack() as stack:
        followers = None
        if "LOCAL_RANK" in os.environ:  # otherwise torch need not load before the config is known to be good
            from rolltap.trainer import ranks

            if not ranks.leads():
                return ranks.follow(settings.as_scored)
            followers = stack.enter_context(ranks.leading())
        run = stack.enter_context(open_run(settings, "", settings.trained_splits, trains=True, resume=not fresh))
        from rolltap.trainer.loop import train

        train(run, followers)
