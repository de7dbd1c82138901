"""Runs inside bubblewrap: listens on the sandbox's own loopback, and relays to the bridge's Unix socket.

Usage: relay.py PORT SOCKET COMMAND...   Standard library only.
"""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _relay(client: socket.socket, path: str) -> None:
    with client, socket.socket(socket.AF_UNIX) as bridge, suppress(OSError):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bridge.connect(path)
        back = threading.Thread(target=_pump, args=(bridge, client))
        back.start()
        _pump(client, bridge)
        back.join()


def _main(port: str, path: str, *command: str) -> None:
    listener = socket.create_server(("127.0.0.1", int(port)))
    if os.fork():
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    threading.stack_size(1 << 18)
    while True:
        threading.Thread(target=_relay, args=(listener.accept()[0], path)).start()


if __name__ == "__main__":
    _main(*sys.argv[1:])
