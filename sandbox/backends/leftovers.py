"""Remove the containers and snapshots of a process that was killed. The engine would keep them for ever.

Each is named and labelled for its process. A shell waits for that process to end, and then removes them. If the shell
was killed too, the next rolltap that looks for an engine does.
"""

import atexit
import functools
import secrets
import subprocess
from collections.abc import Iterable
from contextlib import suppress

from rolltap.sandbox.scratch import dead_owner, own_prefix

# A line on standard input means an orderly end. After a kill, a client of the engine may still be creating something.
_REAPER = """
engine=$1 label=label=rolltap=$2
sweep() {
  for id in $("$engine" ps --all --quiet --filter "$label"); do "$engine" rm --force --volumes "$id"; done
}
sweep_images() {
  for id in $("$engine" images --quiet --filter "$label"); do "$engine" rmi --force "$id"; done
}
read -r _ || { sweep; sleep 2; }
sweep; sweep  # twice, since one whose network another has joined must go last
sweep_images
"""


def new_name(program: str) -> str:
    """Name a container or a snapshot, which must be given `own_label()`."""
    _watch(program, own_prefix())
    return own_prefix() + secrets.token_hex(6)


def own_label() -> str:
    return f"rolltap={own_prefix()}"


def remove_abandoned(program: str, names: Iterable[str]) -> None:
    """Remove all that belongs to the dead owners of any of these containers and images."""
    for owner in {dead_owner(name.removeprefix("localhost/")) for name in names}:
        if owner:
            _finish(_reaper(program, owner))


@functools.cache
def _watch(program: str, owner: str) -> None:
    atexit.register(_finish, _reaper(program, owner))


def _reaper(program: str, owner: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _REAPER, "rolltap-reaper", program, owner],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,  # out of reach of a signal to our process group
    )


def _finish(reaper: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        reaper.communicate(b"\n", timeout=60)
