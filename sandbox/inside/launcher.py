"""Runs inside a sandbox in place of `python SCRIPT`, `python -m MODULE` or `python -c CODE`, with those arguments.

It has the fork server run the program if there is one, and otherwise runs it itself. Either way, the connections that
the program's own process opens are noted on standard error. Standard library only, in Python 3.5's syntax.
"""

import _socket  # `socket` takes longer to import than Python takes to start
import marshal
import os
import struct
import sys

FORK_VARIABLE = "ROLLTAP_FORK_FD"
NOTE = "\x02rolltap: "  # begins a line, such as "connect localhost 5433" or "bind 127.0.0.1 8080"
STARTED = b"+"
_MAX_NOTES = 64
_ACTS = {"socket.getaddrinfo": "connect", "socket.connect": "connect", "socket.bind": "bind"}


def run(arguments: "list[str]") -> None:
    """Run a program as Python would, given the arguments that follow Python's own options."""
    _note_connections()
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main)["__builtins__"] = sys.modules["builtins"]
    first, *rest = arguments
    if first == "-m":
        import runpy

        sys.argv = ["-m", *rest[1:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(rest[0])  # type: ignore[attr-defined]
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        sys.path.insert(0, "")
        exec(compile(rest[0], "<string>", "exec", dont_inherit=True), vars(main))
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        main.__file__ = os.path.abspath(first)
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))


def _note_connections() -> None:
    """A framework may catch the error of a refused connection, so the attempt is what tells of it."""
    noted = set()  # type: ignore[var-annotated]  # Python 3.5 cannot annotate a variable
    stderr = os.dup(2)

    def note(event: str, details: "tuple[object, ...]") -> None:
        if event not in _ACTS:
            return
        address = details if event == "socket.getaddrinfo" else details[1]
        if not isinstance(address, tuple) or len(noted) >= _MAX_NOTES:
            return
        host, port = (part.decode("latin-1") if isinstance(part, bytes) else str(part) for part in address[:2])
        is_wildcard = host in ("None", "", "0.0.0.0", "::")
        if not port.isdigit() or port == "0" or (is_wildcard and event != "socket.bind"):
            return
        line = NOTE + " ".join([_ACTS[event], host, port]) + "\n"
        if line not in noted:
            noted.add(line)
            try:
                os.write(stderr, line.encode(errors="replace"))
            except OSError:
                return

    if hasattr(sys, "addaudithook"):  # from Python 3.8
        sys.addaudithook(note)


def _ask_fork_server(descriptor: int) -> "int | None":
    """Return the program's exit status, or None if the server did not start it."""
    server = _socket.socket(fileno=descriptor)
    request = marshal.dumps((sys.argv[1:], dict(os.environ), os.getcwd()))
    streams = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("3i", 0, 1, 2))
    try:
        server.sendmsg([struct.pack("I", len(request))], [streams])
        server.sendall(request)
        if server.recv(1) != STARTED:
            return None
    except OSError:
        return None
    else:
        status = server.recv(1)
        return status[0] if status else 1
    finally:
        server.close()


def _main() -> None:
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    descriptor = os.environ.pop(FORK_VARIABLE, None)
    status = _ask_fork_server(int(descriptor)) if descriptor else None
    if status is not None:
        os._exit(status)
    run(sys.argv[1:])


if __name__ == "__main__":
    _main()
