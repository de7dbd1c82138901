"""A gateway in a process of its own, for a run. It shares no interpreter lock with the trainer, and ends with it."""

import asyncio
import json
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import uvloop

from rolltap.core.errors import RolltapError
from rolltap.core.garbage import collect_less_often
from rolltap.gateway.serve import SHUTDOWN_SECONDS, serve
from rolltap.gateway.settings import GatewaySettings


@asynccontextmanager
async def gateway_process(settings: GatewaySettings, log: Path) -> AsyncIterator[str]:
    """Gives the URL once it is ready. The settings go by pipe, since they hold the admin key."""
    with log.open("ab") as errors:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=errors,
            start_new_session=True,  # Ctrl-C reaches the run, which then stops the gateway in order
        )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(settings.model_dump_json().encode() + b"\n")
        answer = json.loads(await process.stdout.readline() or "{}")
        if "url" not in answer:
            raise RolltapError(answer.get("error") or f"the gateway died as it started; see {log}")
        yield answer["url"]
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), 3 * SHUTDOWN_SECONDS)
        except TimeoutError:
            process.kill()
            await process.wait()


def _stop_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    collect_less_often()
    settings = GatewaySettings.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)  # whatever libraries print goes to the log
        try:
            uvloop.run(serve(settings, lambda url, _: print(json.dumps({"url": url}), file=parent, flush=True)))
        except RolltapError as error:
            print(json.dumps({"error": str(error)}), file=parent)


if __name__ == "__main__":
    _main()
