"""Confine this process with Landlock and seccomp, become another user, and run a command.

Usage: confine.py SETTINGS_JSON COMMAND...   Standard library only. The numbers are the kernel's public interface.
"""

import ctypes
import errno
import json
import os
import signal
import struct
import sys

TYPE_CHECKING = False  # `typing` is slow to import, and this runs before every command
if TYPE_CHECKING:
    from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_BIND_TCP, _CONNECT_TCP = 1, 2

# System call numbers on x86_64 and on aarch64.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_SOCKET, _SOCKETPAIR, _SENDTO, _SENDMSG, _SENDMMSG = (41, 198), (53, 199), (44, 206), (46, 211), (307, 269)
_FALLOCATE = (285, 47)
_REFUSED = {
    "listen": (50, 201),  # it would bind a port that Landlock never sees
    "io_uring_setup": (425, 425),  # it opens sockets past seccomp
    "truncate": (76, 45),  # Landlock covers it only from version 3
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
    "shmget": (29, 194),  # System V objects outlive their process, and other episodes could open them
    "msgget": (68, 186),
    "semget": (64, 190),
}


def _checked(result: int, what: str) -> int:
    if result < 0:
        sys.exit(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def _syscall(number: int, *arguments: int | bytes | None) -> int:
    return int(_libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def prctl(*arguments: int) -> None:
    _checked(_libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])), "prctl")


def _ruleset(readable: list[str], writable: list[str], ports: list[int]) -> int:
    version = _checked(_syscall(_CREATE_RULESET, None, 0, 1), "this kernel offers no Landlock")
    if ports and version < 4:
        sys.exit("under Landlock, agent.command, sandbox.ports and sandbox.hosts need Linux 6.7 or later")
    handled = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    attributes = struct.pack("QQ", handled, _BIND_TCP | _CONNECT_TCP)[: 16 if version >= 4 else 8]
    ruleset = _checked(_syscall(_CREATE_RULESET, attributes, len(attributes), 0), "Landlock")
    for paths, rights in ((readable, _EXECUTE | _READ_FILE | _READ_DIR), (writable, handled)):
        for path in filter(os.path.exists, paths):
            descriptor = os.open(path, os.O_PATH)
            allowed = rights if os.path.isdir(path) else rights & _FILE_RIGHTS
            _checked(_syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0), path)
            os.close(descriptor)
    for port in ports:
        _checked(_syscall(_ADD_RULE, ruleset, 2, struct.pack("QQ", _CONNECT_TCP, port), 0), "Landlock")
    return ruleset


def _filter(tcp: bool) -> bytes:
    """A BPF program. It allows no socket but a connected pair and, with `tcp`, the kind that Landlock governs."""
    column, architecture = _MACHINES[os.uname().machine]

    def op(code: int, value: int, then: int = 0, otherwise: int = 0) -> bytes:
        return struct.pack("HBBI", code, then, otherwise, value)

    allow, refuse = op(0x06, 0x7FFF0000), op(0x06, 0x50000 | errno.EACCES)

    def refuse_unless(argument: int, mask: int, *values: int) -> bytes:
        tests = b"".join(op(0x15, value, then=len(values) - index) for index, value in enumerate(values))
        return op(0x20, 16 + 8 * argument) + op(0x54, mask) + tests + refuse

    def on(call: tuple[int, int], body: bytes) -> bytes:
        return op(0x15, call[column], otherwise=len(body) // 8 + 1) + body + allow

    stream, whole, fast_open = refuse_unless(1, 0xF, 1), 0xFFFFFFFF, 0x20000000
    only_tcp = refuse_unless(0, whole, 2, 10) + stream + refuse_unless(2, whole, 0, 6)
    return b"".join(
        [
            op(0x20, 4) + op(0x15, architecture, then=1) + refuse,
            op(0x20, 0) + op(0x35, 0x40000000, otherwise=1) + refuse,  # the x32 numbering
            on(_SOCKET, only_tcp if tcp else refuse),
            on(_SOCKETPAIR, refuse_unless(1, 0xF, 1, 5)),  # one of datagrams could send to any path
            on(_SENDTO, refuse_unless(3, fast_open, 0)),  # TCP Fast Open connects past Landlock
            on(_SENDMSG, refuse_unless(2, fast_open, 0)),
            on(_SENDMMSG, refuse_unless(3, fast_open, 0)),
            on(_FALLOCATE, op(0x06, 0x50000 | errno.EOPNOTSUPP)),  # one call could take the whole disk
            *(on(call, refuse) for call in _REFUSED.values()),
            allow,
        ]
    )


def _closed_to_others(path: str) -> bool:
    parent = os.path.dirname(path)
    return parent != path and (not os.stat(parent).st_mode & 1 or _closed_to_others(parent))


def become(uid: int | None, keep_search: bool) -> None:
    """Give up all capabilities, and change to this user if one is given.

    Python often lives under /root. To pass through it the user keeps CAP_DAC_OVERRIDE, which Landlock bounds.
    """
    if keep_search:
        prctl(28, 4)  # PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP: access(2) then honours the capability too
    if uid is not None:
        os.setgroups([])
        os.setresgid(uid, uid, uid)
        os.setresuid(uid, uid, uid)
    kept = 1 << 1 if keep_search else 0
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    _checked(_libc.capset(header, struct.pack("6I", kept, kept, kept, 0, 0, 0)), "capset")
    if keep_search:
        prctl(47, 2, 1)  # PR_CAP_AMBIENT_RAISE


def install_filter(code: bytes) -> None:
    """Put this process and its descendants under a seccomp program."""
    prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    instructions = ctypes.create_string_buffer(code)
    program = ctypes.create_string_buffer(struct.pack("HP", len(code) // 8, ctypes.addressof(instructions)))
    prctl(22, 2, ctypes.addressof(program))  # PR_SET_SECCOMP


def confine(settings: "dict[str, Any]") -> None:
    """Become the sandbox's user, with only its paths and ports."""
    ruleset = _ruleset(settings["readable"], settings["writable"], settings["ports"])
    paths = filter(os.path.exists, settings["readable"] + settings["writable"])
    keep_search = any(_closed_to_others(path) or _closed_to_others(os.path.realpath(path)) for path in paths)
    become(settings["uid"], keep_search)
    prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    install_filter(_filter(tcp=bool(settings["ports"])))
    _checked(_syscall(_RESTRICT_SELF, ruleset, 0), "Landlock")
    os.close(ruleset)


def _main(settings_json: str, *command: str) -> None:
    confine(json.loads(settings_json))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    _main(*sys.argv[1:])
