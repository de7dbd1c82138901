"""rolltap as a process of its own."""

import asyncio
import multiprocessing
import os
import re
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from rolltap.gateway.child import Child

ROLLTAP = (sys.executable, "-m", "rolltap")

_PRELOADED = ["rolltap.gateway.process", "rolltap.gateway.engines.embedded.engine"]


@contextmanager
def serving(*arguments, cwd, program=ROLLTAP, command="serve"):
    """Gives the process of `rolltap serve`, or of another command that takes a port, and its URL."""
    line = [*map(str, [*program, command, "--port", 0, *arguments])]
    with subprocess.Popen(line, cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://[\d.:]+", line := process.stdout.readline())
            assert url, f"it did not start: {line}"
            yield process, url[0]
        finally:
            process.terminate()


def run(*command, cwd, ok=True):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, timeout=900)
    assert (result.returncode == 0) == ok, result.stdout + result.stderr
    return result


def forked_gateways():
    """Inside this context, a run's gateway is forked from a server that has imported torch and transformers.

    Those imports take longer than a tiny model's whole training. The fork runs the gateway's own main function, and
    loads its own model. Commands that a test starts are not affected.
    """
    return patch("rolltap.gateway.process.child", _forked_child)


@asynccontextmanager
async def _forked_child(settings, stop_seconds, log):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    ours, theirs = socket.socketpair()
    with theirs:
        process = context.Process(target=_run_gateway, args=(theirs, log.name, dict(os.environ)))
        await asyncio.to_thread(process.start)
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        writer.write(settings.model_dump_json().encode() + b"\n")
        yield Child(SimpleNamespace(stdin=writer, stdout=reader))
    finally:
        writer.close()
        await asyncio.to_thread(process.join, stop_seconds)
        process.kill()


def _run_gateway(parent, log, environment):
    from rolltap.gateway.process import _main

    os.setpgid(0, 0)  # Ctrl-C is for the parent
    os.environ.clear()
    os.environ.update(environment)
    with parent, open(log, "ab") as errors:
        os.dup2(parent.fileno(), 0)
        os.dup2(parent.fileno(), 1)
        os.dup2(errors.fileno(), 2)
    with open(0, closefd=False) as sys.stdin:
        del sys.argv[1:]
        _main()
