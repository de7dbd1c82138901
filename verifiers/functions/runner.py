"""The two processes of a function's tests. It runs inside the sandbox, on the standard library alone.

runner.py solution LINK_FD         loads the code that the tests send, and answers their calls
runner.py tests LINK_FD JOB_FD     reads a job, runs its tests, and writes their results back
runner.py ROLE CONTROL_FD --fork   does the same in a forked child, for each job that arrives
"""

import contextlib
import ctypes
import gc
import json
import os
import resource
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from rolltap.verifiers.functions import differential, link
else:
    import differential
    import link

    del sys.path[0], sys.modules["differential"], sys.modules["link"]

PRELOADED = ("bisect", "cmath", "copy", "functools", "heapq", "itertools", "math", "random", "re", "string", "typing")


class _OutOfTime(BaseException):
    """Not an Exception, so that the solution's own handlers let it pass."""


def _interrupt(*_: object) -> NoReturn:
    raise _OutOfTime


@contextlib.contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Limit CPU time, which the machine's load does not use up. Code that stops the timers meets the clock's limit."""
    signal.signal(signal.SIGPROF, _interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds + 1)  # kills what no exception stops, such as a loop in C
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        raise TimeoutError(f"over {seconds:.3g} s of CPU time") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@contextlib.contextmanager
def _patience(cpu_seconds: float) -> Iterator[None]:
    """In the tests' process, stop waiting long after a busy machine would have given the solution its CPU time."""
    seconds = 50 + 10 * cpu_seconds
    signal.signal(signal.SIGALRM, _interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _OutOfTime:
        raise TimeoutError(f"no answer in {seconds:.0f} s") from None


def _timed_call(
    function: Callable[..., object], arguments: Sequence[object], seconds: float, by_digest: bool
) -> tuple[object, float]:
    start = time.process_time()
    with _cpu_limit(seconds):
        result = function(*arguments)
    used = time.process_time() - start
    return differential.digest(result) if by_digest else result, used


def _load(source: str, seconds: float | None = None) -> object:
    module = sys.modules["solution"] = type(sys)("solution")
    with _cpu_limit(seconds) if seconds else contextlib.nullcontext():
        exec(compile(source, "solution.py", "exec"), vars(module))
    return module


def serve_solution(descriptor: int) -> None:
    with contextlib.suppress(link.Gone):
        link.End(descriptor, link.OPERATIONS | {"load": _load, "timed_call": _timed_call}).serve()


def _failure(error: BaseException, source: str) -> str:
    """Describe an error, with the line of the tests at which it was raised."""
    place = ""
    frame = error.__traceback__
    while frame:
        if frame.tb_frame.f_code.co_filename == "tests":
            place = " at: " + source.split("\n")[frame.tb_lineno - 1].strip()[:300]
        frame = frame.tb_next
    said = ""
    with contextlib.suppress(BaseException):  # the message may be the solution's own object
        said = str(error)[:500]
    return (f"{type(error).__name__}: {said}".removesuffix(": ") + place).encode(errors="replace").decode()


def _results(
    descriptor: int,
    job: int,
    source: str,
    setup: str,
    names: list[str],
    given: str,
    tests: list[str],
    comparisons: list[dict[str, Any]],
) -> object:
    """Run a job's comparisons and tests. With comparisons, each step has its own time, and a failure ends the job.

    `failures` has an entry for each that ran: why it failed, or None. `fault` is the tests' own.
    """
    scope: dict[str, object] = {"__name__": "tests"}
    try:
        exec(compile(setup, "setup", "exec"), scope)
        given_code, *codes = [compile(text, "tests", "exec") for text in (given, *tests)]
    except Exception as error:
        return {"fault": f"the tests do not load: {error!r}"}
    os.write(job, b" ")  # from here on, the solution may be why this process dies
    end = link.TestsEnd(descriptor)
    taken: dict[str, object] = {}
    first_call = None

    def patience() -> contextlib.AbstractContextManager[None]:
        return _patience(differential.LOAD_SECONDS) if comparisons else contextlib.nullcontext()

    def load() -> None:
        nonlocal first_call
        with patience():
            module = end.ask("load", source, differential.LOAD_SECONDS if comparisons else None)
            taken.update({name: getattr(module, name) for name in names})
            scope.update(taken)
            if all(isinstance(value, end.remote_type) for value in taken.values()):
                first_call = end.asked[0] + 1, "call"
            exec(given_code, scope)

    def compare(comparison: dict[str, Any]) -> None:
        def solution(arguments: Sequence[object], seconds: float, by_digest: bool) -> Any:
            with _patience(seconds):
                return end.ask("timed_call", taken[comparison["entry_point"]], arguments, seconds, by_digest)

        differential.compare(solution, **comparison)

    def run_test(code: CodeType) -> None:
        with patience():
            exec(code, scope)

    steps: list[tuple[Callable[[], object], str]] = [(load, given)]
    steps += [(partial(compare, comparison), "") for comparison in comparisons]
    steps += [(partial(run_test, code), text) for code, text in zip(codes, tests, strict=True)]
    failures: list[str | None] = []
    for step, text in steps:
        try:
            step()
        except BaseException as error:
            # Once the solution has given the tests any value, it may have steered them here.
            cannot_start = isinstance(error, link.CannotCross) and end.asked == first_call
            if (cannot_start or isinstance(error, differential.BrokenReference)) and not any(failures):
                return {"fault": str(error)[:500]}
            failures.append(_failure(error, text))
            if step is load or comparisons or isinstance(error, link.Gone):
                return {"failures": failures, "gone": isinstance(error, link.Gone)}
        else:
            if step is not load:
                failures.append(None)
    return {"failures": failures}


def run_tests(descriptor: int, job: int) -> None:
    with open(job, "rb", closefd=False) as asked, open(job, "wb", closefd=False) as answer:
        results = _results(descriptor, job, **json.loads(asked.readline()))
        answer.write(json.dumps(results).encode() + b"\n")


def _run_role(role: str, descriptors: list[int]) -> NoReturn:
    try:
        if role == "solution":
            serve_solution(*descriptors)
        else:
            run_tests(*descriptors)
    finally:
        os._exit(0)


def fork_for_each_job(role: str, control: socket.socket, seccomp: str, output_bytes: int) -> None:
    """Fork a child for each job. The filter kills one that does more than compute, so none affects the next."""
    libc: Any = ctypes.CDLL(None)
    code = bytes.fromhex(seccomp)
    instructions = ctypes.create_string_buffer(code)
    program = (ctypes.c_ulong * 2)(len(code) // 8, ctypes.addressof(instructions))

    def prctl(*arguments: int) -> None:
        if libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])):
            os.abort()

    prctl(4, 0)  # PR_SET_DUMPABLE: closes this process's entries in /proc
    prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    resource.setrlimit(resource.RLIMIT_FSIZE, (output_bytes, output_bytes))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    for name in PRELOADED:
        __import__(name)
    gc.freeze()
    control.send(b"ready")
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        child = os.fork()
        if child == 0:
            control.close()
            os.dup2(libc.memfd_create(b"stderr", 1), 2)  # MFD_CLOEXEC. conda's Python has no os.memfd_create
            prctl(22, 2, ctypes.addressof(program))  # PR_SET_SECCOMP
            _run_role(role, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        _, status = os.waitpid(child, 0)
        control.send(b"killed" if os.WIFSIGNALED(status) else b"ended")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what is printed decides nothing
    if "--fork" in sys.argv:
        fork_for_each_job(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), **json.load(sys.stdin))
    else:
        _run_role(sys.argv[1], [int(number) for number in sys.argv[2:]])
