"""`rolltap learn` and `rolltap rollback`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rolltap.commands.evaluate import ConfigName, Overrides
from rolltap.core.terminal import say


def learn(
    config: ConfigName,
    overrides: Overrides = None,
    host: Annotated[str, Option(help="Any but loopback needs ROLLTAP_AGENT_KEY set.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    fresh: Annotated[bool, Option("--fresh", help="Start again from the config's model.")] = False,
) -> None:
    """Serve a model, and train it on the scored episodes that arrive. The same command resumes after a stop."""
    from rolltap.orchestrator.config import load_config
    from rolltap.trainer.learning.start import learn

    learn(load_config(config, overrides or ()), host, port, fresh)


def rollback(
    run: Annotated[Path, Argument(help="The folder of a `rolltap learn`, which may be running.")],
    to: Annotated[
        int | None, Option(metavar="VERSION", help="The version to serve.", show_default="the one before the newest")
    ] = None,
) -> None:
    """Give new episodes to an earlier version, and train on from there."""
    from rolltap.gateway.versions.record import roll_back

    say(f"version {roll_back(run, to).serving.number} gets all new episodes, as soon as the gateway has loaded it")
