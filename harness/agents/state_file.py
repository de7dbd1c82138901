"""An episode's state, in a file of its workspace: each reply, and each command's output.

A restarted agent runs from its beginning, and takes what is in the file in place of asking or acting again. So every
layer resumes without a state of its own. The policy can change the file, so nothing read from it is ever run.
"""

import os
import secrets
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

NAME = ".progress.json"
FORMAT = 1

_MAX_BYTES = 16 << 20


class Step(Struct, omit_defaults=True):
    reply: str | None  # None: the context window was full
    call_id: str | None = None
    output: str | None = None


class _File(Struct):
    format: int
    threads: dict[str, list[Step]]


class Progress:
    def __init__(self, workspace: Path, resumed: bool) -> None:
        self._path = workspace / NAME
        self.threads = self._read() if resumed else {}

    def save(self) -> None:
        """Write the file, following no link. A policy that gets in the way only loses its own state."""
        partial = self._path.with_name(f"{NAME}.{secrets.token_hex(8)}")
        with suppress(OSError):
            try:
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
                    file.write(msgspec.json.format(msgspec.json.encode(_File(FORMAT, self.threads))))
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)

    def remove(self) -> None:
        """Remove the file before scoring, with any copy that a kill left half written."""
        with suppress(OSError, RecursionError):
            for path in self._path.parent.glob(f"{NAME}*"):
                shutil.rmtree(path, ignore_errors=True)  # safe even while a server of the agent's swaps in links
                path.unlink(missing_ok=True)

    def _read(self) -> dict[str, list[Step]]:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                data = os.read(descriptor, _MAX_BYTES) if stat.S_ISREG(os.fstat(descriptor).st_mode) else b""
            finally:
                os.close(descriptor)
            found = msgspec.json.decode(data, type=_File)
            if found.format == FORMAT:
                return found.threads
        return {}
