"""Tell which user holds the other end of a loopback connection. Linux lists that for every socket."""

import os
from pathlib import Path

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))


def is_another_user(client_port: int, server_port: int) -> bool:
    """Tell whether the client is neither this user nor root. One that the system does not list counts as this user."""
    for table in filter(Path.exists, _SOCKET_TABLES):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, _, _, _, _, user, *_ = line.split()
            is_client = local.endswith(f":{client_port:04X}") and remote.endswith(f":{server_port:04X}")
            if is_client and int(user) not in (0, os.geteuid()):
                return True
    return False
