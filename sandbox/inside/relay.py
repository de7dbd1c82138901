"""Runs inside a sandbox: listens on ports of its own loopback, and relays each to a Unix socket.

Usage: relay.py FOLDER PORT,PORT... COMMAND...   The socket for a port is FOLDER/PORT.sock.
With --check, it only shows that this Python can run it.
It may run on an image's Python, so it keeps to the standard library and the syntax of Python 3.5.
"""

import errno
import os
import signal
import socket
import sys
import threading
from contextlib import suppress


def _pump(source: socket.socket, sink: socket.socket) -> None:
    try:
        for data in iter(lambda: source.recv(1 << 16), b""):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)  # an answer may still come the other way
    except OSError:
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def _relay(client: socket.socket, path: str) -> None:
    with client, socket.socket(socket.AF_UNIX) as host, suppress(OSError):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host.connect(path)
        back = threading.Thread(target=_pump, args=(host, client))
        back.start()
        _pump(client, host)
        back.join()


def _accept(listener: socket.socket, path: str) -> None:
    while True:
        threading.Thread(target=_relay, args=(listener.accept()[0], path)).start()


def _main(folder: str, ports: str, *command: str) -> None:
    listeners = {}
    for port in ports.split(","):
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(("127.0.0.1", int(port)))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            continue  # in a container, an earlier command's relay is still there
        listener.listen(128)
        listeners[os.path.join(folder, port + ".sock")] = listener
    if not listeners or os.fork():
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    for stream in range(3):  # it outlives the command, whose output must end
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    threading.stack_size(1 << 18)
    for path, listener in listeners.items():
        threading.Thread(target=_accept, args=(listener, path)).start()
    threading.Event().wait()  # no thread can start once the main one has ended


if __name__ == "__main__" and sys.argv[1:] != ["--check"]:
    _main(*sys.argv[1:])
