"""Ctrl-C and SIGTERM end a command, wherever they fall."""

import subprocess
import sys

PROGRAM = """
import os, signal, time
from rolltap import cli

class Finalised:
    def __del__(self):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

def command(prog_name):
    try:
        Finalised()
        time.sleep(60)
    except KeyboardInterrupt:
        print("interrupted")

cli.app = command
cli.main()
"""


def test_a_signal_that_falls_inside_a_finaliser_is_not_lost():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("interrupted\n", "")
