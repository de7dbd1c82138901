"""A seccomp filter under which a process can compute and read files, and change nothing that outlives it."""

import os
import struct

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

# System call numbers on x86_64 and on aarch64.
_ALLOWED = {
    "read": (0, 63),
    "write": (1, 64),
    "close": (3, 57),
    "fstat": (5, 80),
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
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_ALLOWED_WITH = {  # the argument, its mask, and the values that may remain
    "openat": ((257, 56), 2, _WRITING, [0]),
    "ioctl": ((16, 29), 1, 0xFFFFFFFF, [0x5401, 0x5451]),  # TCGETS, FIOCLEX
    "fcntl": ((72, 25), 1, 0xFFFFFFFF, [1, 2, 3]),  # F_GETFD, F_SETFD, F_GETFL
}
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06


def pure_filter() -> bytes | None:
    """A BPF program that kills at any other system call. None on a machine whose numbers are not known."""
    if (machine := os.uname().machine) not in _MACHINES:
        return None
    column, architecture = _MACHINES[machine]

    def op(code: int, value: int, otherwise: int = 0) -> bytes:
        return struct.pack("HBBI", code, 0, otherwise, value)

    def when(value: int, body: bytes) -> bytes:
        return op(_IF_EQUAL, value, len(body) // 8) + body

    allow, kill = op(_RETURN, 0x7FFF0000), op(_RETURN, 0x80000000)
    rules = [when(numbers[column], allow) for numbers in _ALLOWED.values()]
    for numbers, argument, mask, values in _ALLOWED_WITH.values():
        tests = b"".join(when(value, allow) for value in values)
        rules.append(when(numbers[column], op(_LOAD, 16 + 8 * argument) + op(_AND, mask) + tests + kill))
    return op(_LOAD, 4) + when(architecture, op(_LOAD, 0) + b"".join(rules)) + kill
