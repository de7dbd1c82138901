"""The parent's side of a gateway process. The child, in process.py, stops when its standard input closes."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, BinaryIO

from msgspec import Struct, to_builtins

from rolltap.core.errors import RolltapError
from rolltap.gateway.settings import GatewaySettings


class Inherited(Struct, frozen=True):
    """What the first worker gives another: its place, and the descriptors of its two sockets."""

    index: int
    group: str
    folder: str
    public: int
    private: int


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process

    async def url(self, if_dead: str) -> str:
        """Wait until it serves."""
        assert self.process.stdout
        answer = json.loads(await self.process.stdout.readline() or "{}")
        if "url" not in answer:
            raise RolltapError(answer.get("error") or if_dead)
        return str(answer["url"])

    def stop(self) -> None:
        """Have it finish its calls in flight, and exit."""
        assert self.process.stdin
        self.process.stdin.close()


@asynccontextmanager
async def child(
    settings: GatewaySettings, stop_seconds: float, log: BinaryIO | None = None, inherited: Inherited | None = None
) -> AsyncIterator[Child]:
    """Start a gateway process. The settings go by pipe, since they hold the admin key."""
    arguments: Sequence[str] = [json.dumps(to_builtins(inherited))] if inherited else []
    # Ctrl-C reaches the parent, which then stops the child in order. Linux weighs priorities only within a session, so
    # the child stays in this one where it can: uvloop cannot start a process group.
    is_plain_loop = isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop)
    apart: dict[str, Any] = {"process_group": 0} if is_plain_loop else {"start_new_session": True}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "rolltap.gateway.process", *arguments),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=log,
        pass_fds=(inherited.public, inherited.private) if inherited else (),
        **apart,
    )
    assert process.stdin
    started = Child(process)
    try:
        process.stdin.write(settings.model_dump_json().encode() + b"\n")
        yield started
    finally:
        started.stop()
        try:
            await asyncio.wait_for(process.wait(), stop_seconds)
        except TimeoutError:
            process.kill()
            await process.wait()
