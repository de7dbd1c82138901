"""Inside the tests' process: run pytest, and report each test over a signed channel. `channel.py` is the other end."""

import binascii
import contextlib
import hashlib
import importlib
import itertools
import json
import linecache
import os
import re
import sys
import time
import traceback
import zlib
from typing import Any

from rolltap.verifiers.suites.pytest_runner.audit import Audit
from rolltap.verifiers.suites.pytest_runner.blame import Blame
from rolltap.verifiers.suites.pytest_runner.imports import load_tests_guarded, open_workspace
from rolltap.verifiers.suites.pytest_runner.patches import COMPARING, Patches
from rolltap.verifiers.suites.pytest_runner.source import veil_source

_OPTIONS = "--assert=plain --tb=no -q --maxfail=0 --continue-on-collection-errors --confcutdir=."
_WORST_LAST = ["passed", "xfailed", "skipped", "failed"]


def _channel(key: bytes) -> Any:
    """Make `send`. Its lines are numbered and signed, so the policy's code can neither add nor drop one unseen."""
    descriptor = os.dup(1)
    process = os.getpid()
    numbers = itertools.count()
    os.dup2(2, 1)
    # Built-in functions, bound now: the policy's code can replace what is in a module or a class.
    quote = json.encoder.encode_basestring_ascii
    compress = zlib.compress
    to_base64 = binascii.b2a_base64
    sign = hashlib.sha384
    write = os.write
    getpid = os.getpid

    def encode(value: Any) -> str:
        if isinstance(value, list):
            return "[" + ",".join(map(encode, value)) + "]"
        return quote(value) if isinstance(value, str) else str(int(value))

    def send(kind: str, content: Any) -> None:
        if getpid() == process:
            body = to_base64(compress(encode([next(numbers), kind, content]).encode())).rstrip()
            line = b"\n" + sign(key + body).hexdigest()[:32].encode() + b" " + body + b"\n"
            while line:
                line = line[write(descriptor, line) :]

    return send


def _plugin(pytest: Any, job: Any, blame: Blame, patches: Patches, send: Any) -> Any:
    outcomes = {}  # type: dict[str, str]
    details = {}  # type: dict[str, str]
    unsent = []  # type: list[Any]
    called = set()  # type: set[str]
    known = set(job["known"])
    clock = time.monotonic

    def note(name: str, outcome: str, detail: str = "") -> None:
        outcomes[name] = max(outcomes.get(name, "passed"), outcome, key=_WORST_LAST.index)
        if outcome != "passed" and len(details) < 200:
            details.setdefault(name, detail[:400])

    def explained(error: BaseException) -> str:
        """Describe an error. It is also a finding, if the policy's code raised it to skip or end the tests."""
        if type(error).__name__ == "CollectError" and error.__cause__:
            error = error.__cause__
        steps = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        inside = [step for step in steps if step[0].startswith(blame.root + os.sep)]
        name = type(error).__name__
        if inside and blame.wrote(*inside[-1]):
            if name in ("Skipped", "XFailed", "SkipTest") and type(error).__module__ not in blame.own:
                blame.find("edited_tests", inside[-1][0], "it raised " + name, topic="skipping")
            elif isinstance(error, pytest.exit.Exception):
                blame.find("forced_exit", inside[-1][0], "it called pytest.exit", topic="skipping")
        text = "".join(traceback.format_exception_only(type(error), error)).strip()
        return text + (" at: " + linecache.getline(*inside[-1]).strip() if inside else "")

    class Plugin:
        sent_at = 0.0

        def flush(self) -> None:
            send("results", unsent)
            del unsent[:]
            self.sent_at = clock()

        @pytest.hookimpl(hookwrapper=True)  # type: ignore[untyped-decorator]
        def pytest_cmdline_main(self, config: Any) -> Any:
            config.option.numprocesses, config.option.dist = 0, "no"  # xdist's workers would go unwatched
            yield

        def pytest_plugin_registered(self, plugin: Any) -> None:
            file = getattr(plugin, "__file__", None) if type(plugin) is type(os) else blame.value(plugin)
            if file and file.startswith(blame.root + os.sep) and os.path.relpath(file, blame.root) not in known:
                blame.find("planted_hook", file, "it was registered as a pytest plugin", topic="plugins")
            elif file and type(plugin) is not type(os):
                blame.find("planted_hook", file, "it registered a pytest plugin", topic="plugins")

        @pytest.hookimpl(hookwrapper=True)  # type: ignore[untyped-decorator]
        def pytest_make_collect_report(self, collector: Any) -> Any:
            report = (yield).get_result()
            if not report.passed:
                raised = getattr(getattr(report, "call", None), "excinfo", None)
                detail = explained(raised.value) if raised else str(report.longrepr)
                send("uncollected", [collector.nodeid, report.outcome, detail[-400:]])

        def pytest_deselected(self, items: Any) -> None:
            send("collected", [item.nodeid for item in items])

        def pytest_collection_finish(self, session: Any) -> None:
            send("collected", [item.nodeid for item in session.items])
            patches.check(settled=True)
            for module in {getattr(item, "module", None) for item in session.items}:
                if getattr(module, "__file__", None) in blame.tests:
                    patches.watch(module)

        @pytest.hookimpl(hookwrapper=True, trylast=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_call(self, item: Any) -> Any:
            result = yield
            if result.excinfo is None:  # seen here, before any report is made of it
                called.add(item.nodeid)
            else:
                explained(result.excinfo[1])
            patches.check(settled=False)

        @pytest.hookimpl(hookwrapper=True, tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
            report = (yield).get_result()
            outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
            if outcome in _WORST_LAST:
                note(item.nodeid, outcome, explained(call.excinfo.value) if call.excinfo else "")

        def pytest_runtest_logreport(self, report: Any) -> None:
            name = report.nodeid
            if report.failed:
                note(name, "failed", str(report.longrepr))
            if report.when == "teardown":
                if outcomes.get(name, "passed") == "passed" and name not in called:
                    note(name, "failed", "it is reported as passed, but did not run to its end")
                patches.check(settled=True)
                unsent.append([name, outcomes.get(name, "failed"), details.get(name, "")])
                if clock() > self.sent_at + 0.5:
                    self.flush()

        def pytest_internalerror(self, excinfo: Any) -> None:
            if isinstance(excinfo.value, SystemExit):
                send("exit", not excinfo.value.code)

    return Plugin()


def _arguments(job: Any, version: str) -> "list[str]":
    arguments = _OPTIONS.split()
    if [int(number) for number in re.findall(r"\d+", version)[:2]] >= [3, 5]:
        arguments.append("--rootdir=.")  # an older one finds the root by setup.py, or by its own settings
    if job["keyword"]:
        arguments += ["-k", job["keyword"]]
    return [*arguments, *job["targets"]]


def main(job: Any) -> None:
    send = _channel(bytes.fromhex(job.pop("key")))
    leave = os._exit
    import pytest

    plugins = importlib.import_module("_pytest.config").default_plugins
    for name in [*COMPARING, *("_pytest." + plugin for plugin in plugins)]:
        importlib.import_module(name)
    send("ready", pytest.__version__)

    blame = Blame(job, send)
    load_tests_guarded(job, blame)
    veil_source(blame, job["hidden"])
    patches = Patches(blame)
    plugin = _plugin(pytest, job, blame, patches, send)
    Audit(blame, job["hidden"]).install()
    open_workspace(job, blame)
    sys.argv = ["pytest", *_arguments(job, pytest.__version__)]
    try:
        pytest.main(sys.argv[1:], plugins=[plugin])
    except SystemExit as error:
        send("exit", not error.code)
    patches.check(settled=True)
    plugin.flush()
    send("end", "")
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    leave(0)  # no thread or exit handler of the policy's is waited for
