"""Bubblewrap's seccomp filter. The numbers are the kernel's public interface."""

import errno
import os
import struct

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_MACHINES = {  # the architecture, then fallocate, shmget and io_uring_setup
    "x86_64": (0xC000003E, 285, 29, 425),
    "aarch64": (0xC00000B7, 47, 194, 425),
}


def unmetered_calls() -> bytes:
    """A BPF program that refuses what could take the whole disk in one call, or hold memory that no process shows.

    They fail as unsupported, so that programs fall back on ordinary writes.
    """

    def op(code: int, value: int, then: int = 0, otherwise: int = 0) -> bytes:
        return struct.pack("HBBI", code, then, otherwise, value)

    allow, refuse = op(_RETURN, 0x7FFF0000), op(_RETURN, 0x50000 | errno.EOPNOTSUPP)
    if not (numbers := _MACHINES.get(os.uname().machine)):
        return allow
    architecture, *calls = numbers
    native = op(_LOAD, 4) + op(_IF_EQUAL, architecture, then=1) + refuse
    native += op(_LOAD, 0) + op(_IF_AT_LEAST, 0x40000000, otherwise=1) + refuse  # the x32 numbering
    return native + b"".join(op(_IF_EQUAL, call, otherwise=1) + refuse for call in calls) + allow
