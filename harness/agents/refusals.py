"""Say which of an agent's connections failed and what would allow them, and whether that explains a crash.

An unscored episode is worth more to the policy than a zero. So a failed connection excuses a crash only if its address
is the user's, written in the agent's code or settings, and it never excuses an episode that finished.

rolltap sees what the proxy refuses and the sockets that a Python agent's own process opens. Of other programs it learns
only from their error messages after a crash, and it knows those of Node.js, Go, curl and libpq.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rolltap.core.terminal import warn
from rolltap.sandbox.base import Address, Outcome, SandboxSettings

_MAX_WARNINGS = 5
_MAX_IN_DETAIL = 3
_HOST = r"(?P<host>[a-z0-9_.-]{1,253})"
_PORT = r"(?P<port>\d{1,5})"
_ERRORS_WITH_AN_ADDRESS = (
    rf"(?:ECONNREFUSED|EACCES) {_HOST}:{_PORT}",  # Node.js
    rf"getaddrinfo (?:ENOTFOUND|EAI_AGAIN) {_HOST}",
    rf"Failed to connect to {_HOST} port {_PORT}",  # curl
    rf"Could not resolve host: {_HOST}",
    rf'connection to server at "{_HOST}".{{0,60}}, port {_PORT} failed',  # libpq
    rf"dial tcp {_HOST}:{_PORT}",  # Go
)
# Matched at a line's start, where Python names an exception: its message may quote the policy.
_CONNECTION_EXCEPTION = re.compile(
    r"^[ |]*[\w.]*(Connect|Proxy|gaierror|URLError|HTTPError|HTTPStatusError|RemoteDisconnected|RemoteProtocolError"
    r"|ReadError|BrokenPipe|PermissionError|OperationalError|OSError)\w*(:|$)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Refusals:
    detail: str = ""
    explain_crash: bool = False


class RefusalWatch:
    """Reads the outcomes of one agent's commands. It warns of each address once."""

    def __init__(self, own_texts: Iterable[str] = ()) -> None:
        """`own_texts` are what the user wrote of the agent: its settings, and the literals in its code."""
        self._own_text = "\n".join(own_texts).lower()
        self._warned: set[Address] = set()

    def read(self, outcome: Outcome, settings: SandboxSettings, crashed: bool) -> Refusals:
        printed = _addresses_in_errors(outcome.stderr) if crashed else []
        refused = [address for address in (*outcome.refused, *printed) if not settings.allows(address)]
        if not crashed:  # an agent may well have reached a server of its own, in the sandbox
            refused = [address for address in refused if self._is_outside(address)]
        sentences = {address: _refused(address) for address in refused}
        sentences |= {address: _unreachable(address) for address in outcome.unreachable}

        for address, sentence in sentences.items():
            if address not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(address)
                warn(sentence)

        own = [address for address in sentences if self._is_own(address) or address in outcome.unreachable]
        failed_to_connect = bool(printed or _CONNECTION_EXCEPTION.search(outcome.stderr))
        shown = list(dict.fromkeys([*own, *sentences]))[:_MAX_IN_DETAIL]
        return Refusals(
            detail=" ".join(sentences[address] for address in shown),
            explain_crash=crashed and failed_to_connect and bool(own),
        )

    def _is_own(self, address: Address) -> bool:
        word = str(address.port) if address.is_loopback else address.host
        return bool(re.search(rf"(?<![\w.-]){re.escape(word)}(?![\w-]|\.\w)", self._own_text))

    def _is_outside(self, address: Address) -> bool:
        return not address.is_loopback or self._is_own(address) or address.port in _listening_ports()


def _refused(address: Address) -> str:
    if address.is_loopback:
        setting = f"{address.port} to sandbox.ports"
    elif address.port in (80, 443):
        setting = f'"{address.host}" to sandbox.hosts'
    else:
        setting = f'"{address}" to sandbox.hosts'
    return f"The sandbox refused a connection to {address}. If the agent needs it, add {setting}."


def _unreachable(address: Address) -> str:
    setting = "sandbox.ports" if address.is_loopback else "sandbox.hosts"
    return f"Nothing answered at {address}, which {setting} allows. Is the service running?"


def _addresses_in_errors(stderr: str) -> list[Address]:
    found = (match for pattern in _ERRORS_WITH_AN_ADDRESS for match in re.finditer(pattern, stderr[-4000:]))
    return [Address.of(match["host"], int(match.groupdict().get("port", 443))) for match in found]


def _listening_ports() -> set[int]:
    """Read the host's from the kernel's tables. psutil would also go through every process's files."""
    ports = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError):
            for line in Path(table).read_text().splitlines()[1:]:
                _, local, _, state, *_ = line.split()
                if state == "0A":
                    ports.add(int(local.rpartition(":")[2], 16))
    return ports
