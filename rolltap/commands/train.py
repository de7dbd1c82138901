"""`rolltap train`."""

from rolltap.commands.tasks import ConfigName, Overrides


def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Improve a model with GRPO on its agent's episodes."""
    from rolltap.trainer.config import load_config
    from rolltap.trainer.run import open_run

    settings = load_config(config, overrides or ())
    settings.require_trainable()
    with open_run(settings, "", needs=["train", "heldout"], trains=True) as run:
        from rolltap.trainer.loop import train

        train(run)
