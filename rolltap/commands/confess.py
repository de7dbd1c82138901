"""`rolltap confess`."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say


def confess(
    folder: Annotated[Path, Argument(metavar="DIR", help="A trace folder, or a run's folder.")],
    episodes: Annotated[list[str] | None, Argument(help="Ids, or their starts. By default, all.")] = None,
    run: Annotated[Path | None, Option(help="The run whose head confesses.", show_default="the one around DIR")] = None,
    gateway: Annotated[str | None, Option(help="Ask a running gateway that records to DIR.")] = None,
    again: Annotated[bool, Option("--again", help="Also for episodes that have a confession.")] = False,
) -> None:
    """Ask the confession head what the agent really did, in each episode."""
    from rolltap.harness.confess import confess_folder
    from rolltap.traces.store.reader import TraceReader
    from rolltap.trainer.confession.serving import confessor_at, confessor_of

    if run and gateway:
        raise RolltapError("--run starts a gateway and --gateway names a running one. Give one of the two.")
    if gateway and not gateway.startswith(("http://", "https://")):
        raise RolltapError(f"--gateway: expected a URL such as http://127.0.0.1:8000, found {gateway!r}")
    reader = TraceReader(folder)
    for start in episodes or ():
        reader.find(start)  # so that a wrong id is refused before a model loads

    async def ask() -> bool:
        key = os.environ.get("ROLLTAP_ADMIN_KEY", "").strip()
        home = run or reader.folder.absolute().parent
        connection = confessor_at(gateway, key, say) if gateway else confessor_of(home, reader.folder, say)
        async with connection as confessor:
            return await confess_folder(confessor, reader, episodes or (), again)

    if not asyncio.run(ask()):
        raise Exit(1)
