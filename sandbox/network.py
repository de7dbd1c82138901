"""The host's side of a command's network: its bridge, the ports that the user named, and a proxy for named hosts."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from rolltap.sandbox.base import Address, Command, Outcome, SandboxSettings
from rolltap.sandbox.inside.launcher import NOTE
from rolltap.sandbox.paths import scratch_folder

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

_FIRST_OWN_PORT = 28000  # in a sandbox with its own loopback: far from the ports that services usually take
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
_HOP_HEADERS = (b"connection:", b"keep-alive:", b"proxy-")
_MAX_NOTED = 32
_LAUNCHERS_NOTE = re.compile(rf"{NOTE}(connect|bind) (\S*) (\d{{1,5}})\n")


@dataclass
class Network:
    """What one command can reach, and what it tried in vain."""

    bridge_port: int | None = None
    proxy_port: int | None = None
    ports: list[int] = field(default_factory=list)
    """All that it may connect to, as it sees them."""
    sockets: dict[int, Path] = field(default_factory=dict)
    """For a sandbox with its own loopback, the Unix socket behind each port."""
    refused: list[Address] = field(default_factory=list)
    unreachable: list[Address] = field(default_factory=list)

    @property
    def env(self) -> dict[str, str]:
        """The variables that point HTTP clients at the proxy."""
        if not self.proxy_port:
            return {}
        env = dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{self.proxy_port}")
        env |= dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,localhost")
        return env | {"NODE_USE_ENV_PROXY": "1"}

    def report(self, outcome: Outcome) -> Outcome:
        """Add the connections that failed to the command's outcome."""
        notes = [(act, Address.of(host, int(port))) for act, host, port in _LAUNCHERS_NOTE.findall(outcome.stderr)]
        reachable = {*self.ports, *(address.port for act, address in notes if act == "bind")}
        for act, address in notes:
            if act == "connect" and not (address.is_loopback and address.port in reachable):
                _note(self.refused, address)
        stderr = _LAUNCHERS_NOTE.sub("", outcome.stderr)
        return replace(outcome, stderr=stderr, refused=tuple(self.refused), unreachable=tuple(self.unreachable))


def usual_network(settings: SandboxSettings) -> Network:
    """Give the ports of an agent's bridge and proxy in a sandbox with its own loopback."""
    spare_ports = (port for port in count(_FIRST_OWN_PORT) if port not in settings.ports)
    return Network(bridge_port=next(spare_ports), proxy_port=next(spare_ports) if settings.hosts else None)


@asynccontextmanager
async def own_loopback(command: Command, settings: SandboxSettings) -> AsyncIterator[Network]:
    """Serve a Unix socket for each port. Inside the sandbox, relay.py listens on the ports."""
    network = Network()
    usual = usual_network(settings)
    if command.bridge and usual.bridge_port:
        network.bridge_port = usual.bridge_port
        network.sockets[usual.bridge_port] = command.bridge

    handlers: dict[int, Handler] = {}
    if command.network:
        handlers = {port: partial(_to_port, port, network) for port in settings.ports}
    if command.network and usual.proxy_port:
        network.proxy_port = usual.proxy_port
        handlers[network.proxy_port] = partial(_proxy, settings, network)

    async with AsyncExitStack() as stack:
        if handlers:
            folder = stack.enter_context(scratch_folder())  # closed to other users
            for port, handler in handlers.items():
                network.sockets[port] = folder / f"{port}.sock"
                await stack.enter_async_context(_serving(handler, network.sockets[port]))
        network.ports = list(network.sockets)
        yield network


@asynccontextmanager
async def shared_loopback(command: Command, settings: SandboxSettings) -> AsyncIterator[Network]:
    """Serve the bridge and the proxy on free ports, for a sandbox that shares the host's network."""
    network = Network()
    async with AsyncExitStack() as stack:
        if command.bridge:
            server = await stack.enter_async_context(_serving(partial(_to_bridge, command.bridge)))
            network.bridge_port = server.sockets[0].getsockname()[1]
        if command.network and settings.hosts:
            server = await stack.enter_async_context(_serving(partial(_proxy, settings, network)))
            network.proxy_port = server.sockets[0].getsockname()[1]
        network.ports = [port for port in (network.bridge_port, network.proxy_port) if port]
        if command.network:
            network.ports += settings.ports
        yield network


@asynccontextmanager
async def _serving(handler: Handler, path: Path | None = None) -> AsyncIterator[asyncio.Server]:
    """Listen on a Unix socket, or on a free loopback port. No connection outlasts the block."""
    connections: set[asyncio.Task[None]] = set()

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            await handler(reader, writer)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(handle(reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)
        task.add_done_callback(lambda _: writer.close())

    if path:
        server = await asyncio.start_unix_server(accept, path)
        path.chmod(0o666)
    else:
        server = await asyncio.start_server(accept, "127.0.0.1", 0)
    try:
        yield server
    finally:
        server.close()
        for task in connections:
            task.cancel()


async def _to_bridge(bridge: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await _splice((reader, writer), await asyncio.open_unix_connection(bridge))


async def _to_port(port: int, network: Network, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    for host in ("127.0.0.1", "::1"):
        try:
            service = await asyncio.open_connection(host, port)
        except OSError:
            continue
        return await _splice((reader, writer), service)
    _note(network.unreachable, Address("127.0.0.1", port))


async def _proxy(
    settings: SandboxSettings, network: Network, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Serve one connection of an HTTP proxy: a CONNECT tunnel, or one plain request."""
    try:
        head = await reader.readuntil(b"\r\n\r\n")
        request_line, *headers = head.rstrip().split(b"\r\n")
        method, target, version = request_line.decode("ascii").split()
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        address = Address.of(url.hostname or "", url.port or 80)
    except (ValueError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        return _answer(writer, "400 Bad Request", "This is an HTTP proxy.")

    if not settings.allows(address):
        _note(network.refused, address)
        return _answer(writer, "403 Forbidden", f"The sandbox refused a connection to {address}.")
    try:
        far_reader, far_writer = await asyncio.open_connection(address.host, address.port)
    except OSError:
        _note(network.unreachable, address)
        return _answer(writer, "502 Bad Gateway", f"{address} did not answer.")

    if method == "CONNECT":
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    else:
        path = url._replace(scheme="", netloc="").geturl() or "/"
        kept = [header for header in headers if not header.lower().startswith(_HOP_HEADERS)]
        # The client's next request may be for another host, so it needs a connection of its own.
        lines = [f"{method} {path} {version}".encode(), *kept, b"Connection: close"]
        far_writer.write(b"\r\n".join(lines) + b"\r\n\r\n")
    await _splice((reader, writer), (far_reader, far_writer))


def _answer(writer: asyncio.StreamWriter, status: str, text: str) -> None:
    writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(text)}\r\nConnection: close\r\n\r\n{text}".encode())


def _note(addresses: list[Address], address: Address) -> None:
    if address not in addresses and len(addresses) < _MAX_NOTED:
        addresses.append(address)


async def _splice(near: Stream, far: Stream) -> None:
    """Copy bytes both ways, until each side has finished sending."""
    (near_reader, near_writer), (far_reader, far_writer) = near, far
    try:
        await asyncio.gather(_pump(near_reader, far_writer), _pump(far_reader, near_writer))
    finally:
        far_writer.close()


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except (OSError, RuntimeError):  # uvloop raises the latter on a closed transport
        writer.close()
