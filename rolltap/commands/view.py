"""`rolltap view`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rolltap.core.terminal import say


def view(
    folders: Annotated[
        list[Path] | None, Argument(metavar="DIR...", help="Trace folders, runs, or folders of runs. Default: runs.")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1. 0 takes any that is free.")] = 8080,
    tokenizer: Annotated[
        Path | None, Option(help="A tokenizer.json or its folder, if the model is not on this machine.")
    ] = None,
    any_user: Annotated[bool, Option("--any-user", help="Let this machine's other users read the traces too.")] = False,
) -> None:
    """Look at runs and episodes in a browser. It only reads, and follows a live run."""
    from rolltap.viewer.library import Library

    with Library(folders or [Path("runs")], tokenizer) as library:
        from rolltap.viewer.server import serve  # it takes a while, and the library is reading meanwhile

        asyncio.run(serve(library, port, lambda url: say(f"viewing at {url}"), any_user=any_user))
