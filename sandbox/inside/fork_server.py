"""Import an agent's libraries once, then fork a child into each sandbox that asks. forking.py has the whole picture.

Usage: fork_server.py SETTINGS_JSON   It runs on the agent's Python, outside any sandbox. Standard library only.
The server itself never holds anything of an episode's: it forks before a launcher's request is read.
"""

from __future__ import annotations

import ctypes
import fcntl
import gc
import importlib.util
import json
import marshal
import os
import resource
import signal
import socket
import struct
import sys
import sysconfig
import tempfile
from contextlib import suppress
from typing import Any, NoReturn

WARNING = "rolltap cannot fork: "

# What these libraries import only at their first request.
_IMPORTED_LATE = {
    "openai": ("openai.resources.chat:Completions", "openai.resources.responses:Responses"),
    "anthropic": ("anthropic.resources:Messages",),
    "httpx": ("httpcore",),
    "httpx2": ("httpcore2",),
    "anyio": ("anyio._backends._asyncio",),
}
_CHANGES_FILES = ("os.mkdir", "os.remove", "os.rename", "os.symlink", "os.link", "os.chmod", "os.truncate")
_USES_NETWORK = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
_NS_GET_USERNS = 0xB701
_PR_SET_DUMPABLE, _PR_CAPBSET_DROP = 4, 24

_libc = ctypes.CDLL(None, use_errno=True)


class CannotFork(Exception):
    """A fork would not behave as a fresh process does."""


def _beside(name: str) -> Any:
    """Load one of rolltap's scripts under no name, so that it takes the place of none of the agent's modules."""
    spec = importlib.util.spec_from_file_location(name, os.path.join(os.path.dirname(__file__), f"{name}.py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Preloader:
    """Imports libraries, and watches that they do nothing that is an episode's own or that a sandbox would refuse.

    This guards against accidents, such as a library that loads a .env file. The libraries are the user's, and trusted.
    """

    def __init__(self, readable: list[str]) -> None:
        self._readable = tuple(os.path.join(path, "") for path in (*readable, "/proc", "/dev"))
        self._given = dict(os.environ)
        self._read: set[str] = set()
        self._changed: dict[str, str] = {}
        self._watching = False
        self._wrote = ""

    def load(self, modules: list[str]) -> None:
        environ_type: Any = type(os.environ)
        getitem = environ_type.__getitem__

        def noting(environ: Any, name: str) -> Any:
            self._read.add(os.fsdecode(name))
            return getitem(environ, name)

        sysconfig.get_config_vars()  # it reads HOME, for a folder that no sandbox has
        find_temporary_folder = vars(tempfile)["_get_default_tempdir"]  # it would write a trial file
        vars(tempfile)["_get_default_tempdir"] = lambda: os.environ["TMPDIR"]
        descriptors = os.listdir("/proc/self/fd")
        sys.addaudithook(self._watch)
        environ_type.__getitem__ = noting
        self._watching = True
        try:
            for name in modules:
                _import(name)
            for library, late in _IMPORTED_LATE.items():
                for name in late if library in sys.modules else ():
                    _import(name)
        except (Exception, SystemExit) as error:
            raise CannotFork(f"importing {name} raised {error!r}") from error
        finally:
            self._watching = False
            environ_type.__getitem__ = getitem
            vars(tempfile)["_get_default_tempdir"] = find_temporary_folder

        gc.collect()
        if self._wrote:
            raise CannotFork(f"a library writes {self._wrote} as it is imported")
        if len(os.listdir("/proc/self/task")) > 1:
            raise CannotFork("a library starts a thread as it is imported")
        if len(os.listdir("/proc/self/fd")) > len(descriptors):
            raise CannotFork("a library keeps a file open from when it is imported")
        self._changed = {name: value for name, value in os.environ.items() if self._given.get(name) != value}

    def environment(self, wanted: dict[str, str]) -> dict[str, str]:
        """Return what `wanted` would be after the imports. Raises if they would have gone otherwise under it."""
        pythons_own = {name for name in (*wanted, *self._given) if name.startswith(("PYTHON", "LD_"))}
        for name in sorted(self._read | pythons_own):
            if wanted.get(name) != self._given.get(name):
                raise CannotFork(f"{name} is read as they are imported, and differs between episodes")
        return {**wanted, **self._changed}

    def _watch(self, event: str, details: tuple[Any, ...]) -> None:
        if not self._watching:
            return
        if event in _USES_NETWORK:
            raise ConnectionRefusedError("there is no network while libraries are imported")
        if (event != "open" and event not in _CHANGES_FILES) or isinstance(details[0], int):
            return
        path = os.path.abspath(os.fsdecode(details[0]))
        if path != os.devnull and (event != "open" or details[2] & (os.O_WRONLY | os.O_RDWR)):
            self._wrote = path
            raise PermissionError(path)
        if not os.path.join(path, "").startswith(self._readable):
            raise FileNotFoundError(f"the sandbox hides {path}")


def _import(statement: str) -> None:
    """Import `module`, or `module:name` as `from module import name` does. One that is not installed is skipped."""
    module, _, name = statement.partition(":")
    try:
        __import__(module, fromlist=[name] if name else [])
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve(control: socket.socket) -> tuple[dict[str, Any], socket.socket, socket.socket]:
    """Fork for each request. Returns only in a fork: the confinement, the launcher's socket and the lifeline."""
    signal.signal(signal.SIGCHLD, _reap)
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 1 << 18, 2)
        if not message:
            os._exit(0)
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            control.close()
            return json.loads(message), socket.socket(fileno=descriptors[0]), socket.socket(fileno=descriptors[1])
        for descriptor in descriptors:
            os.close(descriptor)


def _receive(channel: socket.socket) -> tuple[int, tuple[int, ...], Any]:
    """Read the launcher's process id, its standard streams and its request."""
    size, ancillary, _, _ = channel.recvmsg(4, 2 * socket.CMSG_SPACE(12))
    if not size:  # its sandbox ended first
        os._exit(0)
    parts = {kind: struct.unpack("3i", data) for _, kind, data in ancillary}
    with channel.makefile("rb") as stream:
        request = marshal.loads(stream.read(struct.unpack("I", size)[0]))
    return parts[socket.SCM_CREDENTIALS][0], parts[socket.SCM_RIGHTS], request


def _join_namespaces(pid: int, user: bool) -> None:
    """Enter a process's namespaces. Of its process namespace, only our children become members."""
    kinds = ("cgroup", "ipc", "uts", "net", "pid", "mnt", "user")
    theirs = {kind: os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds}
    ours = {kind: os.stat(f"/proc/self/ns/{kind}") for kind in kinds}
    if os.path.samestat(os.fstat(theirs["net"]), ours["net"]):
        raise CannotFork("the launcher is in no sandbox")

    def enter(descriptor: int) -> None:
        if _libc.setns(descriptor, 0):
            raise OSError(ctypes.get_errno(), "cannot enter the sandbox's namespaces")

    if user:  # bubblewrap may nest two: the outer one owns the other namespaces
        owner = fcntl.ioctl(theirs["mnt"], _NS_GET_USERNS)
        enter(owner)
        ours["user"] = os.fstat(owner)
        os.close(owner)
    for kind, descriptor in theirs.items():
        if not os.path.samestat(os.fstat(descriptor), ours[kind]):
            enter(descriptor)
        os.close(descriptor)


def _confine(confine: Any, confinement: dict[str, Any]) -> None:
    """Take on the limits, the user and the filters that the sandbox gave its own first process."""
    os.setsid()
    for name, value in confinement["limits"].items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), (value, value))
    if "landlock" in confinement:
        confine.confine(confinement["landlock"])
    else:
        for capability in range(64):
            _libc.prctl(_PR_CAPBSET_DROP, *map(ctypes.c_ulong, (capability, 0, 0, 0)))  # the last few do not exist
        confine.become(confinement["uid"], keep_search=False)
        confine.install_filter(bytes.fromhex(confinement["seccomp"]))
    confine.prctl(_PR_SET_DUMPABLE, 1)  # or, after a change of user, it could not read its own /proc


def _report_exit(child: int, channel: socket.socket, lifeline: socket.socket) -> NoReturn:
    """Tell the launcher how the child ended, as a shell would. Then keep this process id until rolltap is done."""
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(OSError):
        channel.sendall(bytes([128 - code if code < 0 else code]))
    channel.close()
    with suppress(OSError):
        lifeline.recv(1)
    os._exit(0)


def _reseed() -> None:
    """`random` reseeds itself in a fork. These do not."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].seed()


def _fork_into_sandbox(settings: dict[str, Any], started: bytes) -> list[str]:
    """Serve. Returns only in a confined child, with the arguments of the program that it is to run."""
    if sys.version_info < (3, 11):  # noqa: UP036  An older one does not find its environment by PYTHONEXECUTABLE.
        raise CannotFork("that needs Python 3.11 or later")
    confine = _beside("confine")
    preloader = Preloader(settings["readable"])
    preloader.load(settings["modules"])
    for name in settings["own_modules"]:
        if name in sys.modules:
            raise CannotFork(f"the agent's module {name} has the name of an installed one")
    sys.stdout.flush()
    gc.freeze()  # or a child's collections would copy every page

    confinement, channel, lifeline = _serve(socket.socket(fileno=settings["control"]))
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)  # when rolltap closes it, SIGIO ends this process
    lifeline.sendall(str(os.getpid()).encode())
    launcher_pid, streams, (arguments, wanted, folder) = _receive(channel)
    env = preloader.environment(wanted)
    if "landlock" not in confinement:
        if confinement["uid"] is None and os.stat("/proc/self/exe").st_uid == os.getuid():
            raise CannotFork("the sandbox's user owns the system's dynamic loader")
        _join_namespaces(launcher_pid, user=confinement["uid"] is None)
    child = os.fork()
    if child:
        for descriptor in streams:
            os.close(descriptor)
        _report_exit(child, channel, lifeline)

    lifeline.close()
    try:
        _confine(confine, confinement)
        os.chdir(folder)
    except BaseException:
        channel.shutdown(socket.SHUT_RDWR)  # so that the launcher takes no exit status for a start
        raise
    os.environ.clear()
    os.environ.update(env)
    _reseed()
    with channel:
        channel.sendall(started)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return list(arguments)


def _main() -> None:
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    del os.environ["PYTHONEXECUTABLE"]
    launcher = _beside("launcher")
    try:
        arguments = _fork_into_sandbox(json.loads(sys.argv[1]), launcher.STARTED)
    except ConnectionError:  # the episode ended first
        os._exit(0)
    except (Exception, SystemExit) as error:
        os.write(2, f"{WARNING}{error}\n".encode(errors="replace"))
        os._exit(1)
    launcher.run(arguments)


if __name__ == "__main__":
    _main()
