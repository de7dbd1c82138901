"""Run a solution and its tests in two sandboxes: a standing pair where that is safe, and otherwise a new one.

Starting two sandboxes and two Pythons costs many times what most tests do. A standing pair forks for each job, under a
filter that allows computation alone. A job that needs more, such as a file or a thread, is run again in a new pair.
"""

import asyncio
import json
import math
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from rolltap.sandbox.base import Command, Limit, Outcome, Sandbox, SandboxError
from rolltap.sandbox.paths import scratch_folder
from rolltap.sandbox.seccomp import compute_only_filter
from rolltap.verifiers.functions.differential import Oracle

_RUNNER = Path(__file__).with_name("runner.py")
_PARTING_SECONDS = 1  # for a solution to end, once its tests have


class Comparison(msgspec.Struct, frozen=True):
    """Inputs on which a function of the solution's must agree with a reference."""

    entry_point: str
    reference: str
    inputs: str  # Python for a list, with the arguments of each call
    results: str | None = None  # Python for a list of what is expected. By default, what the reference returns
    oracle: Oracle = "equal"
    tolerance: float = 0


class Job(msgspec.Struct, frozen=True):
    source: str
    setup: str
    names: Sequence[str]
    given: str
    tests: Sequence[str]
    comparisons: Sequence[Comparison] = ()


class Results(msgspec.Struct, frozen=True):
    failures: Sequence[str | None] = ()
    gone: bool = False  # the solution's process ended before the tests did
    fault: str | None = None
    exceeded: Limit | None = None


async def _run(
    sandbox: Sandbox, role: str, ends: Sequence[socket.socket], seconds: float, fork_settings: object = None
) -> Outcome:
    """Run runner.py in a sandbox, and hand it these ends of socket pairs.

    The ends are closed once it is over, even if it never started, so that whoever waits on them learns of it.
    """
    descriptors = [end.fileno() for end in ends]
    argv = [sys.executable, "-s", str(_RUNNER), role, *map(str, descriptors)]
    stdin = b""
    if fork_settings:
        argv.append("--fork")
        stdin = json.dumps(fork_settings).encode()
    try:
        with scratch_folder() as workspace:
            command = Command(
                argv,
                workspace,
                seconds,
                stdin=stdin,
                env={"PYTHONHASHSEED": "0"},
                readable=[_RUNNER, _RUNNER.with_name("link.py"), _RUNNER.with_name("differential.py")],
                pass_fds=descriptors,
            )
            return await sandbox.run(command)
    finally:
        for end in ends:
            end.close()


_DIED = Results(["the tests' process died after it had loaded the solution"])


async def _ask(channel: socket.socket, job: Job) -> Results | None:
    """Send a job to the tests' process. Returns None if that died before it loaded the solution."""
    loop = asyncio.get_running_loop()
    data = b""
    channel.setblocking(False)
    with suppress(ConnectionError):
        await loop.sock_sendall(channel, msgspec.json.encode(job) + b"\n")
        while more := await loop.sock_recv(channel, 1 << 16):
            data += more
            if data.endswith(b"\n"):
                return msgspec.json.decode(data, type=Results)
    return _DIED if data else None


async def _stopped(*tasks: asyncio.Task[Outcome]) -> list[Outcome | BaseException]:
    for task in tasks:
        task.cancel()
    return await asyncio.gather(*tasks, return_exceptions=True)


async def run_in_new_pair(sandbox: Sandbox, job: Job, seconds: float) -> Results:
    """Run a job in two sandboxes that are started for it alone."""
    near, far = socket.socketpair()  # between the tests and the solution
    ours, theirs = socket.socketpair()  # between this process and the tests
    with near, far, ours, theirs:
        solution = asyncio.create_task(_run(sandbox, "solution", [far], seconds))
        tests = asyncio.create_task(_run(sandbox, "tests", [near, theirs], seconds))
        try:
            results = await _ask(ours, job)
        finally:  # an end closes only as its task ends, so a task that caused this has its outcome by now
            endings = await _stopped(solution, tests)
    for ending in endings:
        if isinstance(ending, Exception):
            raise ending
        if isinstance(ending, Outcome) and ending.exceeded:
            return Results(exceeded=ending.exceeded)
    return results or Results(fault=f"the tests' process died: {getattr(endings[1], 'stderr', '')[-300:]}")


class _Worker:
    def __init__(self, sandbox: Sandbox, role: str, seccomp: bytes) -> None:
        self.control, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.control.setblocking(False)
        settings = {"seccomp": seccomp.hex(), "output_bytes": sandbox.limits.output_kb << 10}
        self._task = asyncio.create_task(_run(sandbox, role, [far], math.inf, fork_settings=settings))

    async def receive(self) -> bytes:
        """Wait for its next message. Returns no bytes if it has ended."""
        with suppress(ConnectionError):
            return await asyncio.get_running_loop().sock_recv(self.control, 16)
        return b""

    async def close(self) -> None:
        await _stopped(self._task)
        self.control.close()


class FunctionWorkers:
    """A pool of standing pairs. They start when first needed, one for each job in flight."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._seccomp = compute_only_filter()
        self._idle: list[tuple[_Worker, _Worker]] = []

    async def run(self, job: Job, seconds: float) -> Results | None:
        """Run a job in a standing pair. Returns None if the job needs a new pair."""
        if not self._seccomp:
            return None
        is_new = not self._idle
        if is_new:
            solution = _Worker(self._sandbox, "solution", self._seccomp)
            tests = _Worker(self._sandbox, "tests", self._seccomp)
        else:
            solution, tests = self._idle.pop()
        reusable = False
        try:
            if is_new and [await solution.receive(), await tests.receive()] != [b"ready", b"ready"]:
                return None
            async with asyncio.timeout(seconds):
                results = await _hand_over(solution, tests, job)
            if results is _DIED:  # the filter may have killed it
                results = None
            endings = [b"", b""]
            with suppress(TimeoutError):  # a busy machine can be this slow, so it decides nothing
                async with asyncio.timeout(_PARTING_SECONDS):
                    endings = [await solution.receive(), await tests.receive()]
            reusable = all(endings)
            # A solution that the filter killed is run again in a new pair, unless it has already failed a test.
            if results and results.gone and endings[0] != b"ended" and not any(results.failures[:-1]):
                return None
            return results
        except TimeoutError:
            return Results(exceeded="time")
        except (OSError, SandboxError):
            return None
        finally:
            if reusable:
                self._idle.append((solution, tests))
            else:
                await asyncio.gather(solution.close(), tests.close())

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(worker.close() for pair in idle for worker in pair))


async def _hand_over(solution: _Worker, tests: _Worker, job: Job) -> Results | None:
    near, far = socket.socketpair()  # between the tests and the solution
    ours, theirs = socket.socketpair()  # between this process and the tests
    with ours:
        with near, far, theirs:
            socket.send_fds(solution.control, [b"j"], [far.fileno()])
            socket.send_fds(tests.control, [b"j"], [near.fileno(), theirs.fileno()])
        return await _ask(ours, job)
