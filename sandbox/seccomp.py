"""Assemble seccomp filters, as classic BPF programs. The numbers are the kernel's public interface.

The host assembles them, and hands the bytes to bubblewrap or to a script inside the sandbox.

32-bit programs do not run under this filter.
"""

import errno
import os
import struct
from typing import NamedTuple

from rolltap.sandbox.base import SandboxError


class _Machine(NamedTuple):
    architecture: int  # its AUDIT_ARCH value
    column: int  # of _NUMBERS


_MACHINES = {"x86_64": _Machine(0xC000003E, column=0), "aarch64": _Machine(0xC00000B7, column=1)}

# System call numbers on x86_64 and on aarch64, which lacks some.
_ONLY_COMPUTE: dict[str, tuple[int, int | None]] = {
    "read": (0, 63),
    "write": (1, 64),
    "close": (3, 57),
    "stat": (4, None),  # with lstat, what a Python built for an older glibc calls in place of newfstatat
    "fstat": (5, 80),
    "lstat": (6, None),
    "lseek": (8, 62),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "brk": (12, 214),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "pread64": (17, 67),
    "mremap": (25, 216),
    "madvise": (28, 233),
    "setitimer": (38, 103),
    "getpid": (39, 172),
    "uname": (63, 160),
    "getcwd": (79, 17),
    "sysinfo": (99, 179),
    "gettid": (186, 178),
    "futex": (202, 98),
    "getdents64": (217, 61),
    "clock_gettime": (228, 113),
    "clock_nanosleep": (230, 115),
    "exit_group": (231, 94),
    "newfstatat": (262, 79),
    "getrandom": (318, 278),
}
_BYPASS_LANDLOCK = {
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
_NUMBERS: dict[str, tuple[int, int | None]] = {
    **_ONLY_COMPUTE,
    **_BYPASS_LANDLOCK,
    "ioctl": (16, 29),
    "socket": (41, 198),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "socketpair": (53, 199),
    "fcntl": (72, 25),
    "openat": (257, 56),
    "fallocate": (285, 47),
    "sendmmsg": (307, 269),
}
_FIRST_X32_NUMBER = 0x40000000

_ALL_BITS = 0xFFFFFFFF
_AF_INET, _AF_INET6 = 2, 10
_SOCK_TYPE_MASK, _SOCK_STREAM, _SOCK_SEQPACKET = 0xF, 1, 5
_IPPROTO_TCP = 6
_MSG_FASTOPEN = 0x20000000
_TCGETS, _FIOCLEX = 0x5401, 0x5451
_F_GETFD, _F_SETFD, _F_GETFL = 1, 2, 3

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_INSTRUCTION = struct.Struct("HBBI")


def _op(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return _INSTRUCTION.pack(code, skip_if_true, skip_if_false, value)


_LOAD_NUMBER = _op(_LOAD, 0)
_LOAD_ARCHITECTURE = _op(_LOAD, 4)
_ALLOW = _op(_RETURN, 0x7FFF0000)
_KILL = _op(_RETURN, 0x80000000)
_DENIED = _op(_RETURN, 0x50000 | errno.EACCES)
_UNSUPPORTED = _op(_RETURN, 0x50000 | errno.EOPNOTSUPP)


def _load_argument(index: int, mask: int) -> bytes:
    return _op(_LOAD, 16 + 8 * index) + _op(_AND, mask)


def _if_equal(value: int, body: bytes) -> bytes:
    """Run `body` if the loaded word is `value`, and skip it otherwise."""
    return _op(_IF_EQUAL, value, skip_if_false=len(body) // _INSTRUCTION.size) + body


def _on_calls(machine: _Machine, rules: dict[str, bytes]) -> bytes:
    """Run the rule of the system call whose number is loaded. Each rule must end in a return."""
    numbered = [(_NUMBERS[name][machine.column], rule) for name, rule in rules.items()]
    return b"".join(_if_equal(number, rule) for number, rule in numbered if number is not None)


def _allow_by_default(machine: _Machine, rules: dict[str, bytes], foreign: bytes) -> bytes:
    """Build a filter that allows what no rule names. Calls in another architecture's numbering get `foreign`."""
    check_architecture = _LOAD_ARCHITECTURE + _op(_IF_EQUAL, machine.architecture, skip_if_true=1) + foreign
    check_x32 = _LOAD_NUMBER + _op(_IF_AT_LEAST, _FIRST_X32_NUMBER, skip_if_false=1) + foreign
    return check_architecture + check_x32 + _on_calls(machine, rules) + _ALLOW


def _deny_unless(argument: int, values: list[int], mask: int = _ALL_BITS) -> bytes:
    """Deny the call unless its masked argument is one of `values`. Otherwise, go on to the next instruction."""
    tests = [_op(_IF_EQUAL, value, skip_if_true=len(values) - index) for index, value in enumerate(values)]
    return _load_argument(argument, mask) + b"".join(tests) + _DENIED


def _allow_or_kill(argument: int, values: list[int], mask: int = _ALL_BITS) -> bytes:
    """Allow the call if its masked argument is one of `values`. Otherwise, kill the process."""
    return _load_argument(argument, mask) + b"".join(_if_equal(value, _ALLOW) for value in values) + _KILL


def bubblewrap_filter() -> bytes:
    """Build a filter that refuses what could take the whole disk in one call, or hold memory that no process shows.

    Those calls fail as unsupported, so that programs fall back on ordinary writes.
    """
    machine = _MACHINES.get(os.uname().machine)
    if not machine:
        return _ALLOW
    rules = dict.fromkeys(["fallocate", "shmget", "io_uring_setup"], _UNSUPPORTED)
    return _allow_by_default(machine, rules, foreign=_UNSUPPORTED)


def landlock_filter(tcp: bool) -> bytes:
    """Build a filter that allows no socket but a connected pair and, with `tcp`, the kind that Landlock governs."""
    machine = _MACHINES.get(os.uname().machine)
    if not machine:
        raise SandboxError(f"it runs only on {' and '.join(_MACHINES)}")
    only_tcp = (
        _deny_unless(0, [_AF_INET, _AF_INET6])
        + _deny_unless(1, [_SOCK_STREAM], mask=_SOCK_TYPE_MASK)
        + _deny_unless(2, [0, _IPPROTO_TCP])
    )
    checks = {
        "socket": only_tcp if tcp else _DENIED,
        # A pair of datagram sockets could send to any path.
        "socketpair": _deny_unless(1, [_SOCK_STREAM, _SOCK_SEQPACKET], mask=_SOCK_TYPE_MASK),
        # TCP Fast Open connects past Landlock.
        "sendto": _deny_unless(3, [0], mask=_MSG_FASTOPEN),
        "sendmsg": _deny_unless(2, [0], mask=_MSG_FASTOPEN),
        "sendmmsg": _deny_unless(3, [0], mask=_MSG_FASTOPEN),
        "fallocate": _UNSUPPORTED,  # one call could take the whole disk
        **dict.fromkeys(_BYPASS_LANDLOCK, _DENIED),
    }
    rules = {name: check + _ALLOW for name, check in checks.items()}
    return _allow_by_default(machine, rules, foreign=_DENIED)


def compute_only_filter() -> bytes | None:
    """Build a filter under which a process can compute and read files, and is killed at any other system call.

    Such a process changes nothing that outlives it. Returns None on a machine whose numbers are not known.
    """
    machine = _MACHINES.get(os.uname().machine)
    if not machine:
        return None
    rules = {
        **dict.fromkeys(_ONLY_COMPUTE, _ALLOW),
        "openat": _allow_or_kill(2, [0], mask=os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC),
        "ioctl": _allow_or_kill(1, [_TCGETS, _FIOCLEX]),
        "fcntl": _allow_or_kill(1, [_F_GETFD, _F_SETFD, _F_GETFL]),
    }
    return _LOAD_ARCHITECTURE + _if_equal(machine.architecture, _LOAD_NUMBER + _on_calls(machine, rules)) + _KILL
