"""A gateway in a process of its own, for a run or as a further worker.

It shares no interpreter lock with its parent, and ends with it.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import uvloop

from rolltap.core.errors import RolltapError
from rolltap.core.garbage import collect_less_often
from rolltap.gateway.child import Inherited, child
from rolltap.gateway.serve import SHUTDOWN_SECONDS, serve
from rolltap.gateway.settings import GatewaySettings
from rolltap.gateway.workers.group import joined


@asynccontextmanager
async def gateway_process(settings: GatewaySettings, log: Path) -> AsyncIterator[str]:
    """Gives the URL once it is ready."""
    with log.open("ab") as errors:
        async with child(settings, stop_seconds=3 * SHUTDOWN_SECONDS, log=errors) as gateway:
            yield await gateway.url(if_dead=f"the gateway died as it started; see {log}")


def _stop_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    collect_less_often()
    settings = GatewaySettings.model_validate_json(sys.stdin.buffer.readline())
    group = joined(settings, msgspec.json.decode(sys.argv[1], type=Inherited)) if sys.argv[1:] else None
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)  # whatever libraries print goes to the log

        def answer(**fields: str) -> None:
            print(json.dumps(fields), file=parent)
            parent.close()

        try:
            uvloop.run(serve(settings, lambda url, _: answer(url=url), group))
        except RolltapError as error:
            if parent.closed:
                sys.exit(f"error: {error}")
            answer(error=str(error))


if __name__ == "__main__":
    _main()
