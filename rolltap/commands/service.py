"""`rolltap service`."""

import os
from typing import Annotated

from typer import Option

from rolltap.commands.evaluate import ConfigName, Overrides


def service(
    config: ConfigName,
    overrides: Overrides = None,
    host: Annotated[str, Option(help="Any but loopback needs ROLLTAP_ADMIN_KEY set.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8100,
) -> None:
    """Run and score episodes for another trainer, over HTTP."""
    from rolltap.orchestrator.config import load_config
    from rolltap.orchestrator.service.serve import serve

    serve(load_config(config, overrides or ()), host, port, os.environ.get("ROLLTAP_ADMIN_KEY", "").strip() or None)
