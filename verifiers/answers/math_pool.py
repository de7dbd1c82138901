"""Hand formulas to a standing worker in a sandbox, since sympy takes a second to import and can run without end."""

import asyncio
import json
import math
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, cast

from rolltap.sandbox.base import Command, Outcome, SandboxError, SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.sandbox.paths import scratch_folder

Comparison = Literal["equal", "different", "exceeded", "unreadable"]

IDLE_SECONDS = 120
_SCRIPT = Path(__file__).with_name("math_worker.py")
_idle: list["_Worker"] = []  # each leaves when its task ends: after IDLE_SECONDS, or with its event loop


class _Worker:
    def __init__(self, limits: SandboxSettings) -> None:
        self.channel, far = socket.socketpair()
        self.channel.setblocking(False)
        self.task = asyncio.create_task(self._serve(limits, far))
        self.expiry: asyncio.TimerHandle | None = None

    async def _serve(self, limits: SandboxSettings, far: socket.socket) -> Outcome:
        """In a sandbox of its own: a task's may be an image that has no Python."""
        try:
            with far, scratch_folder() as folder:
                sandbox = await choose_sandbox(SandboxSettings(kind=limits.kind), lambda _: None)
                argv = [sys.executable, "-I", str(_SCRIPT), str(far.fileno())]
                return await sandbox.run(Command(argv, folder, math.inf, readable=[_SCRIPT], pass_fds=[far.fileno()]))
        finally:
            if self in _idle:
                self.retire()

    def retire(self) -> None:
        with suppress(ValueError):
            _idle.remove(self)
        self.channel.close()
        self.task.cancel()

    async def ask(self, job: bytes) -> list[str]:
        loop, said = asyncio.get_running_loop(), b""
        with suppress(ConnectionError):
            await loop.sock_sendall(self.channel, job + b"\n")
            while said in (b"", b"began\n") and (more := await loop.sock_recv(self.channel, 64)):
                said += more
        return said.decode().split()


async def compare(
    expected: str, answers: Sequence[str], digits: int, seconds: float, limits: SandboxSettings
) -> Comparison:
    """Compare LaTeX formulas in an idle worker, or a new one. Decimals must agree to `digits` significant digits."""
    loop = asyncio.get_running_loop()
    if worker := next((worker for worker in _idle if worker.task.get_loop() is loop), None):
        _idle.remove(worker)
    worker = worker or _Worker(limits)
    if worker.expiry:
        worker.expiry.cancel()
    try:
        said = await worker.ask(json.dumps([expected, answers, digits, seconds]).encode())
        if not said:
            raise SandboxError(f"math-verify did not start: {(await worker.task).stderr[-300:]}")
    except BaseException:
        worker.retire()
        raise
    if said == ["began"]:  # the answer brought the whole sandbox down
        worker.retire()
        return "exceeded"
    _idle.append(worker)
    worker.expiry = loop.call_later(IDLE_SECONDS, worker.retire)
    return cast(Comparison, said[-1])
