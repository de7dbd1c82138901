"""Confine this process with Landlock and seccomp, become another user, and run a command.

Usage: confine.py SETTINGS_JSON COMMAND...   Standard library only. The numbers are the kernel's public interface.
The settings hold `uid`, `readable`, `writable`, `ports`, and `seccomp`: a filter from seccomp.py, in hex.
"""

import ctypes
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
_RULE_PATH, _RULE_PORT = 1, 2
_ASK_VERSION = 1

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_SECUREBITS, _PR_SET_NO_NEW_PRIVS, _PR_CAP_AMBIENT = 1, 22, 28, 38, 47
_SECCOMP_MODE_FILTER = 2
_SECBIT_NO_SETUID_FIXUP = 4
_AMBIENT_RAISE = 2
_CAP_DAC_OVERRIDE = 1
_CAPABILITY_VERSION_3 = 0x20080522


def _checked(result: int, what: str) -> int:
    if result < 0:
        sys.exit(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def _syscall(number: int, *arguments: int | bytes | None) -> int:
    return int(_libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def prctl(*arguments: int) -> None:
    _checked(_libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])), "prctl")


def _ruleset(readable: list[str], writable: list[str], ports: list[int]) -> int:
    """Build a Landlock ruleset that allows only these paths and ports. Returns its descriptor."""
    version = _checked(_syscall(_CREATE_RULESET, None, 0, _ASK_VERSION), "this kernel offers no Landlock")
    if ports and version < 4:
        sys.exit("under Landlock, agent.command, sandbox.ports and sandbox.hosts need Linux 6.7 or later")
    known_rights = {1: 13, 2: 14}.get(version, 15)  # versions 2 and 3 each added one
    all_rights = (1 << known_rights) - 1
    attributes = struct.pack("Q", all_rights)
    if version >= 4:
        attributes += struct.pack("Q", _BIND_TCP | _CONNECT_TCP)
    ruleset = _checked(_syscall(_CREATE_RULESET, attributes, len(attributes), 0), "Landlock")

    for paths, rights in ((readable, _EXECUTE | _READ_FILE | _READ_DIR), (writable, all_rights)):
        for path in filter(os.path.exists, paths):
            descriptor = os.open(path, os.O_PATH)
            allowed = rights if os.path.isdir(path) else rights & _FILE_RIGHTS
            rule = struct.pack("=Qi", allowed, descriptor)
            _checked(_syscall(_ADD_RULE, ruleset, _RULE_PATH, rule, 0), path)
            os.close(descriptor)
    for port in ports:
        rule = struct.pack("QQ", _CONNECT_TCP, port)
        _checked(_syscall(_ADD_RULE, ruleset, _RULE_PORT, rule, 0), "Landlock")
    return ruleset


def _closed_to_others(path: str) -> bool:
    """Tell whether some folder on the way to `path` lacks the search permission for other users."""
    parent = os.path.dirname(path)
    return parent != path and (not os.stat(parent).st_mode & 1 or _closed_to_others(parent))


def become(uid: int | None, keep_search: bool) -> None:
    """Give up all capabilities, and change to this user if one is given.

    Python often lives under /root. To pass through it the user keeps CAP_DAC_OVERRIDE, which Landlock bounds.
    """
    if keep_search:
        prctl(_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP)  # access(2) then honours the capability too
    if uid is not None:
        os.setgroups([])
        os.setresgid(uid, uid, uid)
        os.setresuid(uid, uid, uid)
    kept = 1 << _CAP_DAC_OVERRIDE if keep_search else 0
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    _checked(_libc.capset(header, struct.pack("6I", kept, kept, kept, 0, 0, 0)), "capset")
    if keep_search:
        prctl(_PR_CAP_AMBIENT, _AMBIENT_RAISE, _CAP_DAC_OVERRIDE)


def install_filter(code: bytes) -> None:
    """Put this process and its descendants under a seccomp program."""
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    instructions = ctypes.create_string_buffer(code)
    program = ctypes.create_string_buffer(struct.pack("HP", len(code) // 8, ctypes.addressof(instructions)))
    prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def confine(settings: "dict[str, Any]") -> None:
    """Become the sandbox's user, with only its paths and ports."""
    ruleset = _ruleset(settings["readable"], settings["writable"], settings["ports"])
    paths = filter(os.path.exists, settings["readable"] + settings["writable"])
    keep_search = any(_closed_to_others(path) or _closed_to_others(os.path.realpath(path)) for path in paths)
    become(settings["uid"], keep_search)
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    install_filter(bytes.fromhex(settings["seccomp"]))
    _checked(_syscall(_RESTRICT_SELF, ruleset, 0), "Landlock")
    os.close(ruleset)


def _main(settings_json: str, *command: str) -> None:
    confine(json.loads(settings_json))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    _main(*sys.argv[1:])
