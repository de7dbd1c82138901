"""Let a gateway's workers use one copy of an adapter on a server: the first loads it, and the last unloads it."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path

from rolltap.core.disk import claim

POLL_SECONDS = 0.01


@asynccontextmanager
async def file_lock(path: Path) -> AsyncIterator[None]:
    """Exclude other tasks and processes. It polls, since a thread that waits for a lock cannot be cancelled."""
    with path.open("ab") as file:
        while not claim(file.fileno()):
            await asyncio.sleep(POLL_SECONDS)
        yield


class Sharing:
    """With no other worker, there is nothing to agree on."""

    def tag(self, adapter: Path) -> str:
        """End an adapter's name on the server. Other weights never get the same."""
        return secrets.token_hex(4)

    def lock(self, server: str) -> AbstractAsyncContextManager[None]:
        """Hold this while counting an adapter's users, and while loading or unloading it."""
        return nullcontext()

    def join(self, server: str, name: str) -> int:
        """Count one more user of an adapter. Returns how many others it has."""
        return 0

    def leave(self, server: str, name: str) -> int:
        """Count one user less. Returns how many are left."""
        return 0


class SharingByFiles(Sharing):
    """Keeps the locks and the counts in a folder that only this gateway's workers use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def tag(self, adapter: Path) -> str:
        """All workers derive the same tag, which changes if any of the adapter's files is written again."""
        stats = [(file.name, file.stat()) for file in sorted(adapter.glob("adapter_*"))]
        stamps = [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats]
        return _digest(self._folder, adapter, stamps)

    def lock(self, server: str) -> AbstractAsyncContextManager[None]:
        return file_lock(self._folder / f"{_digest(server)}.lock")

    def join(self, server: str, name: str) -> int:
        return self._add(server, name, 1) - 1

    def leave(self, server: str, name: str) -> int:
        return self._add(server, name, -1)

    def _add(self, server: str, name: str, change: int) -> int:
        file = self._folder / f"{_digest(server, name)}.users"
        users = change + (int(file.read_text()) if file.exists() else 0)
        if users > 0:
            file.write_text(str(users))
        else:
            file.unlink(missing_ok=True)
        return max(users, 0)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
