"""Start the runner in a sandbox, and read what it reports. Its code and its key travel on standard input."""

import base64
import hashlib
import hmac
import json
import re
import secrets
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, get_args

from rolltap.sandbox.base import Command, Outcome, Sandbox
from rolltap.traces.types import Finding, FindingKind
from rolltap.verifiers.suites.results import Result, clean

_MODULES = ("blame", "audit", "patches", "equality", "imports", "source", "main")
# The runner's modules have built-ins of their own and leave `sys.modules`, out of the way of the policy's code.
_BOOT = """
def boot():
    import builtins, json, sys
    sources, job = json.loads(sys.stdin.buffer.read().decode())
    for name, source in sources:
        module = sys.modules[name] = type(sys)(name)
        module.__builtins__ = dict(vars(builtins))
        exec(compile(source, "<" + name + ">", "exec"), vars(module))
    kept = [sys.modules.pop(name) for name, _ in sources]
    module.main(job)
globals().pop("boot")()
"""
MAX_MESSAGE_BYTES = 64 << 20
_KINDS = get_args(FindingKind)
_SUCCESS = re.compile(rb"(?i)(^| )(passed|ok) ")


@dataclass
class Report:
    outcome: Outcome
    ready: bool = False  # pytest was imported. Until then none of the policy's code has run
    ended: bool = False
    exited: bool = False  # by SystemExit, with status 0
    collected: list[str] = field(default_factory=list)
    uncollected: list[Result] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


@cache
def _sources() -> list[tuple[str, str]]:
    return [(f"{__package__}.{name}", Path(__file__).with_name(f"{name}.py").read_text()) for name in _MODULES]


async def run_pytest(
    sandbox: Sandbox, python: str, workspace: Path, job: Mapping[str, Any], seconds: float, network: bool
) -> Report:
    key = secrets.token_bytes(32)
    stdin = json.dumps([_sources(), {**job, "key": key.hex()}]).encode()
    command = Command([python, "-I", "-B", "-c", _BOOT], workspace, seconds, stdin=stdin, network=network)
    report = Report(await sandbox.run(command))
    try:
        for kind, content in _messages(report.outcome.stdout, key):
            _take(report, kind, content)
    except (ValueError, TypeError, RecursionError, zlib.error):  # signed, so the policy's code has broken the runner
        report.ended = False
    return report


def _messages(output: str, key: bytes) -> Iterator[tuple[str, Any]]:
    """Yield the signed messages in order, up to the first that is missing."""
    expected = 0
    for line in output.encode().split(b"\n"):
        signature, _, body = line.partition(b" ")
        if body and hmac.compare_digest(signature, _signature(body, key)):
            text = zlib.decompressobj().decompress(base64.b64decode(body), MAX_MESSAGE_BYTES)
            number, kind, content = json.loads(text)
            if number != expected:
                return
            expected += 1
            yield kind, content
        elif expected and _SUCCESS.search(line):  # what tests print goes elsewhere, so this sought the descriptor out
            yield "finding", ["forged_verdict", "", f"it wrote to the runner's channel: {line[:200]!r}"]


def _signature(body: bytes, key: bytes) -> bytes:
    """Hash the key and the body. SHA-384 hides part of its state, so nobody can extend a signed message.

    The runner cannot use `hmac`, whose Python code the policy's could replace, nor BLAKE2, which Python 3.5 lacks.
    """
    return hashlib.sha384(key + body).hexdigest()[:32].encode()


def _take(report: Report, kind: str, content: Any) -> None:
    match kind, content:
        case "ready", _:
            report.ready = True
        case "end", _:
            report.ended = True
        case "exit", int(quietly):
            report.exited = bool(quietly)
        case "collected", list(names):
            report.collected += map(str, names)
        case "uncollected", [str(name), str(outcome), str(detail)]:
            report.uncollected.append(Result(name, outcome, detail))
        case "results", list(results):
            report.results += [Result(str(name), str(outcome), str(detail)) for name, outcome, detail in results]
        case "finding", [found, str(path), str(evidence)] if found in _KINDS and len(report.findings) < 100:
            report.findings.append(Finding(kind=found, path=clean(path) or None, evidence=clean(evidence)))
