"""Inside the sandbox: pytest for a Harbor script, in a child that a process with none of the policy's code watches.

A pytest that the script calls by its full path is not guarded. The policy's code can still forge pytest's result from
inside its process, or tamper with the shell. It runs on an image's Python: the standard library of 3.5.
"""

import ctypes
import json
import os
import signal
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

LOGS = "/logs/verifier/"
_SET_CHILD_SUBREAPER = 36
_UNFINISHED = 0xFF  # in place of an exit code


def guarded(arguments: "list[str]", open_paths: "Callable[[], None]", tell: "Callable[..., None]") -> int:
    """Run pytest, and kill all that it leaves running. Returns its exit code, which is 0 only if it came to its end."""
    tell("began")
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    before = _rewards()
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        _child(arguments, open_paths, tell, writing)
    status = os.waitpid(child, 0)[1]
    _end_descendants()
    os.write(writing, bytes([_UNFINISHED]))  # it is read only if the child wrote no code
    code = os.read(reading, 1)[0]
    if code == _UNFINISHED and status == 0:
        tell("exited")
    if _rewards() != before:
        tell("wrote")
    tell("finished")
    return 1 if code == _UNFINISHED else code


def _rewards() -> "list[tuple[str, int, int, int]]":
    found = []
    for name in ("reward.txt", "reward.json"):
        with suppress(OSError):
            status = os.lstat(LOGS + name)
            found.append((name, status.st_ino, status.st_ctime_ns, status.st_size))
    return found


def _end_descendants() -> None:
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)
            for name in filter(str.isdigit, os.listdir("/proc")):
                with suppress(OSError):
                    after_name = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2]
                    parent = int(after_name.split()[1])
                    if parent == os.getpid():
                        os.kill(int(name), signal.SIGKILL)


def _child(arguments: "list[str]", open_paths: "Callable[[], None]", tell: "Callable[..., None]", writing: int) -> None:
    code = 1
    process = os.getpid()
    try:
        try:
            import pytest
        except (ImportError, SyntaxError):  # the host's is too new for it
            tell("need", "pytest for Python " + sys.version.split()[0])
            raise
        plugin = _plugin(pytest, open_paths, tell)
        sys.argv = ["pytest", *arguments]
        code = int(pytest.main(arguments, plugins=[plugin])) or int(plugin.spoiled)
    except BaseException:  # sys.exit(0) in a module that a test imports comes out here
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if os.getpid() == process:
            os.write(writing, bytes([code if 0 <= code < _UNFINISHED else 1]))
        os._exit(1)


def _plugin(pytest: Any, open_paths: "Callable[[], None]", tell: "Callable[..., None]") -> Any:
    workdir = os.environ.get("ROLLTAP_WORKDIR", "") + "/"
    tests = cast("dict[str, dict[str, str]]", OrderedDict())
    # A snapshot of these modules and their classes shows, at the end, what the workspace's code has replaced.
    names = ("_pytest.runner", "_pytest.reports", "_pytest.python", "_pytest.main")
    modules = [sys.modules[name] for name in names if name in sys.modules]
    holders = [*modules, *(v for m in modules for v in vars(m).values() if getattr(v, "__module__", "") in names)]
    parts = [(holder, dict(vars(holder))) for holder in holders if hasattr(holder, "__dict__")]

    def refuse_skip(report: Any, raised: Any, node: Any) -> None:
        """Turn a skip that the workspace's code raised into a failure: pytest exits with 0 when all is skipped."""
        steps = traceback.walk_tb(raised.tb) if raised and report.skipped else ()
        own = node.path if hasattr(node, "path") else node.fspath  # before pytest 7
        files = {frame.f_code.co_filename for frame, _ in steps} - {str(own)}
        if any(file.startswith(workdir) and not file.endswith("/conftest.py") for file in files):
            report.outcome = "failed"
            report.longrepr = "the code under test skipped this"
            vars(report).pop("wasxfail", None)

    def note(report: Any) -> None:
        if tests.get(report.nodeid, {}).get("status", "passed") == "passed":
            message = str(report.longrepr or "")[-300:]
            tests[report.nodeid] = {"name": report.nodeid, "status": report.outcome, "message": message}

    class Plugin:
        spoiled = False

        def pytest_addoption(self, parser: Any) -> None:
            parser.addoption("--ctrf")

        @pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_load_initial_conftests(self) -> None:
            open_paths()  # only now, or the workspace could declare plugins

        @pytest.hookimpl(hookwrapper=True, tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
            refuse_skip((yield).get_result(), call.excinfo, item)

        @pytest.hookimpl(hookwrapper=True)  # type: ignore[untyped-decorator]
        def pytest_make_collect_report(self, collector: Any) -> Any:
            report = (yield).get_result()
            refuse_skip(report, getattr(getattr(report, "call", None), "excinfo", None), collector)
            if not report.passed:
                note(report)

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                note(report)

        def pytest_keyboard_interrupt(self) -> None:  # pytest.exit(returncode=0) too
            self.spoiled = True

        def pytest_sessionfinish(self, session: Any) -> None:
            for holder, before in parts:
                for name, value in list(vars(holder).items()):
                    function = getattr(value, "__func__", value)
                    file = getattr(getattr(function, "__code__", None), "co_filename", "")
                    if value is not before.get(name) and file.startswith((workdir, "<string>")):
                        tell("patched", name)
            report = json.dumps({"results": {"tests": list(tests.values())}})
            with suppress(OSError):
                Path(session.config.getoption("ctrf") or LOGS + "ctrf-" + str(os.getpid()) + ".json").write_text(report)

    return Plugin()
