"""The commands that run an agent on tasks: `rollout`, `eval` and `train`."""

from typing import Annotated

from typer import Argument

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A TOML file, or a shipped config, such as cpu or gpu.")]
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
