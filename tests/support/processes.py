"""rolltap as a process of its own."""

import re
import subprocess
import sys
from contextlib import contextmanager

ROLLTAP = (sys.executable, "-m", "rolltap")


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
