"""Start a gateway's other workers, and watch them.

All accept connections on the one public socket. Each also has a Unix socket, on which the others reach it.
"""

import asyncio
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.child import Child, Inherited, child
from rolltap.gateway.settings import GatewaySettings
from rolltap.gateway.workers.worker import Worker

BACKLOG = 2048


@dataclass(frozen=True)
class Group:
    """What one process has of its gateway's workers. Only the first has `children`."""

    worker: Worker
    public: socket.socket
    private: socket.socket | None = None
    children: Sequence[Child] = ()

    async def wait_until_ready(self) -> None:
        for index, other in enumerate(self.children, 1):
            await other.url(if_dead=f"worker {index} of the gateway died as it started")

    async def wait_for(self, stop: asyncio.Event) -> None:
        """Return at the signal to stop. Raises if a worker ends first.

        None is started again: it would lack the weights and the head that were published to it.
        """
        exits = [asyncio.create_task(other.process.wait()) for other in self.children]
        stopped = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([stopped, *exits], return_when=asyncio.FIRST_COMPLETED)
            for index, ended in enumerate(exits, 1):
                if ended.done() and not stop.is_set():
                    code = ended.result()
                    how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                    raise RolltapError(f"worker {index} of the gateway {how}, so the others have stopped too")
        finally:
            for task in (stopped, *exits):
                task.cancel()
            for other in self.children:  # now, so that all finish their calls at the same time
                other.stop()


@asynccontextmanager
async def started(settings: GatewaySettings, public: socket.socket, stop_seconds: float) -> AsyncIterator[Group]:
    """Start the other workers, if the settings ask for any. Yields the first worker's group."""
    first = Worker(count=settings.workers)
    if not first.has_peers:
        yield Group(first, public)
        return
    async with AsyncExitStack() as stack:
        first = replace(first, folder=Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rolltap-"))))
        own = stack.enter_context(_listening(first.socket_of(first.index)))
        children = []
        with ExitStack() as theirs:  # closed here, so that a dead worker's socket refuses connections
            # All listen before any worker starts, so a request for one that is still starting waits for it.
            sockets = [theirs.enter_context(_listening(first.socket_of(index))) for index in range(1, first.count)]
            for index, private in enumerate(sockets, 1):
                inherited = Inherited(index, first.group, str(first.folder), public.fileno(), private.fileno())
                children.append(await stack.enter_async_context(child(settings, stop_seconds, inherited=inherited)))
        yield Group(first, public, own, children)


def joined(settings: GatewaySettings, inherited: Inherited) -> Group:
    """Take up what the first worker has handed down."""
    worker = Worker(inherited.index, settings.workers, inherited.group, Path(inherited.folder))
    return Group(worker, socket.socket(fileno=inherited.public), socket.socket(fileno=inherited.private))


def _listening(path: Path) -> socket.socket:
    try:
        return socket.create_server(str(path), family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        reason = f"cannot make a worker's socket in {path.parent}: {describe(error)}"
        raise RolltapError(f"{reason}. Set TMPDIR to a folder with a short path.") from error
