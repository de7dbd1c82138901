"""Start Python commands by forking a process that has already imported their libraries.

A sandbox starts as usual. Its Python command is launcher.py, which hands its arguments, environment and standard
streams to the fork server (fork_server.py). The server forks, and the child joins that sandbox, under the same user,
filters and limits, before it runs the command. If the server cannot do that, the launcher runs the command itself.
"""

import json
import socket
import subprocess
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rolltap.core.terminal import warn
from rolltap.sandbox.base import Command
from rolltap.sandbox.inside.fork_server import WARNING
from rolltap.sandbox.inside.launcher import FORK_VARIABLE
from rolltap.sandbox.paths import SCRIPTS
from rolltap.sandbox.supervise import tree


class ForkServer:
    """The server's process. It starts when first asked, and ends with this object or with rolltap."""

    def __init__(
        self,
        python: Sequence[str],
        modules: Sequence[str],
        own_modules: Sequence[str],
        env: Mapping[str, str],
        readable: Sequence[Path],
    ) -> None:
        """`python` is the interpreter and its options. While they load, `modules` see `env` and `readable`.

        Each module is `module` or `module:name`. `own_modules` are the agent's, which the server must not import.
        """
        self._python = python
        self._env = env
        self._settings = {
            "modules": list(modules),
            "own_modules": list(own_modules),
            "readable": [str(path) for path in readable],
        }
        self._control: socket.socket | None = None

    def request(self, confinement: Mapping[str, Any], descriptors: Sequence[int]) -> None:
        """Ask for a fork. If the server is gone, the launcher finds its socket closed, and runs the command itself."""
        with suppress(OSError):
            self._control = self._control or self._start()
            socket.send_fds(self._control, [json.dumps(confinement).encode()], descriptors)

    def _start(self) -> socket.socket:
        control, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        control.setblocking(False)
        weakref.finalize(self, control.close)
        python, *options = self._python
        settings = json.dumps(self._settings | {"control": far.fileno()})
        with far:
            process = subprocess.Popen(
                [*_loader(), str(Path(python).resolve()), *options, str(SCRIPTS / "fork_server.py"), settings],
                env={**self._env, "PYTHONEXECUTABLE": python},
                cwd="/",
                stdin=subprocess.PIPE,  # pipes, as a command's streams are
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[far.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=_pass_on_warning, args=(process,), daemon=True).start()
        return control


def _loader() -> list[str]:
    """Find the dynamic loader. A fork can name its program as /proc/self/exe, so that must not be the user's Python."""
    mapped = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return [path for path in mapped if Path(path).name.startswith("ld-")][:1]


def _pass_on_warning(process: subprocess.Popen[bytes]) -> None:
    """Show the server's first warning, and reap it when it ends."""
    warned = False
    with process:
        for line in process.stdout or ():
            _, marked, reason = line.decode(errors="replace").strip().partition(WARNING)
            if marked and not warned:
                warn(f"the agent imports its libraries anew in each episode, which is slower: {reason}")
                warned = True


@dataclass(frozen=True)
class Fork:
    command: Command
    """With what its launcher needs to find the server."""
    lifeline: socket.socket | None = None
    """The fork's parent sends its process id here, and lives until this closes. The fork ends with it."""

    def processes(self) -> list[Any]:
        """List the fork and its descendants, which are not the sandbox's first process's."""
        with suppress(OSError, ValueError):
            if self.lifeline:
                parent = int(self.lifeline.recv(16, socket.MSG_PEEK | socket.MSG_DONTWAIT))
                return [process for process in tree(parent) if process.pid != parent]
        return []


@contextmanager
def forked(command: Command, confinement: Mapping[str, Any]) -> Iterator[Fork]:
    """Have the command's fork server, if it has one, stand by. `confinement` is what its child must take on."""
    if not command.fork_server:
        yield Fork(command)
        return
    launcher_end, server_end = socket.socketpair()
    lifeline, far_lifeline = socket.socketpair()
    with lifeline, launcher_end:
        with server_end, far_lifeline:
            server_end.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)  # the kernel then names the launcher
            command.fork_server.request(confinement, [server_end.fileno(), far_lifeline.fileno()])
        env = {**command.env, FORK_VARIABLE: str(launcher_end.fileno())}
        yield Fork(replace(command, env=env, pass_fds=[*command.pass_fds, launcher_end.fileno()]), lifeline)
