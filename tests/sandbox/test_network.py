"""Named ports, hosts and secrets in every kind of sandbox. Each server is the test's own, on loopback."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from containers import image
from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.harness.tasks.environments.images import ImageEnvironment
from rolltap.sandbox.backends.bubblewrap import Bubblewrap
from rolltap.sandbox.backends.landlock import Landlock
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import Address, Command, SandboxSettings
from rolltap.sandbox.paths import scratch_folder
from scripted import until

HOST = "127.0.0.2"  # it stands for another machine: only 127.0.0.1 is kept from the proxy


@pytest.fixture
def workspace():
    with scratch_folder() as folder:
        yield folder


@pytest.fixture(params=["root", "user namespace", "landlock", "container"])
def run(request, workspace):
    if os.geteuid() != 0 and request.param in ("root", "landlock"):
        pytest.skip("needs root")
    small = image("3.6") if request.param == "container" else None

    async def run(source, ports=(), hosts=(), **options):
        limits = SandboxSettings(ports=ports, hosts=hosts)
        if request.param == "container":
            sandbox = await ImageEnvironment(small, "/new").start(workspace, Unconfined(limits))
        elif request.param == "landlock":
            sandbox = Landlock(limits)
        else:
            sandbox = Bubblewrap(limits, as_root=request.param == "root")
        try:
            outcome = await sandbox.run(Command(["python3", "-c", source], workspace, 60, **options))
        finally:
            if small:
                await sandbox.close()
        assert outcome.exit_code == 0, outcome.stderr
        return outcome

    return run


@pytest.fixture
async def shouting():
    """Starts servers that answer only once the client has finished sending, and gives their ports."""

    async def shout(reader, writer):
        writer.write((await reader.read()).upper())
        writer.close()

    async with AsyncExitStack() as stack:

        async def start(host="127.0.0.1"):
            server = await stack.enter_async_context(await asyncio.start_server(shout, host, 0))
            return server.sockets[0].getsockname()[1]

        yield start


async def test_a_named_port_is_reached_by_the_agent_alone_and_no_other_port_is(run, shouting):
    named, other = await shouting(), await shouting()
    source = f"""
import socket
for address in [("127.0.0.1", {named}), ("localhost", {named}), ("127.0.0.1", {other})]:
    try:
        with socket.create_connection(address) as server:
            server.sendall(b"hi")
            server.shutdown(socket.SHUT_WR)
            print(server.recv(9).decode())
    except OSError:
        print("refused")
"""
    assert (await run(source, ports=[named], network=True)).stdout.split() == ["HI", "HI", "refused"]
    assert (await run(source, ports=[named])).stdout.split() == ["refused"] * 3


async def test_the_proxy_leads_to_named_hosts_alone(run):
    seen = []

    async def echo(request):
        seen.append(request.raw_path)
        return web.Response(body=await request.read())

    async with RawTestServer(echo, host=HOST) as named, RawTestServer(echo, host=HOST) as other:
        source = f"""
import http.client, os, urllib.request
def plain(port):
    return urllib.request.urlopen(f"http://{HOST}:{{port}}/plain?a=1", b"body").read().decode()
def tunnel(port):
    connection = http.client.HTTPConnection(os.environ["HTTPS_PROXY"].partition("//")[2])
    connection.set_tunnel("{HOST}", port)
    connection.request("POST", "/tunnel", b"body")
    return connection.getresponse().read().decode()
def direct(port):
    return http.client.HTTPConnection("{HOST}", port).connect()
for way, port in [(plain, {named.port}), (tunnel, {named.port}), (plain, {other.port}), (tunnel, {other.port}),
                  (direct, {other.port})]:
    try:
        print(way(port))
    except OSError:
        print("refused")
"""
        outcome = await run(source, hosts=[f"{HOST}:{named.port}"], network=True)
        assert outcome.stdout.split() == ["body", "body", "refused", "refused", "refused"]
        assert (seen, outcome.refused) == (["/plain?a=1", "/tunnel"], (Address(HOST, other.port),))


async def test_a_named_port_where_nothing_listens_is_reported(workspace):
    with socket.socket() as idle:
        idle.bind(("127.0.0.1", 0))
        port = idle.getsockname()[1]
        command = Command(["bash", "-c", f"cat < /dev/tcp/127.0.0.1/{port}"], workspace, 60, network=True)
        outcome = await Bubblewrap(SandboxSettings(ports=[port]), as_root=False).run(command)
    assert outcome.unreachable == (Address("127.0.0.1", port),)


async def test_a_secret_arrives_whole_and_is_on_no_command_line(run, workspace, tmp_path):
    value = 'it\'s "$HOME" `id` \\n é\nzq-second-line\n'
    source = """
import os, sys, time
open("up", "w")
while not os.path.exists("go"):
    time.sleep(0.01)
print(os.environ["KEY"] + sys.stdin.read(), end="")
"""
    running = asyncio.ensure_future(run(source, secrets={"KEY": value}, stdin=b"input"))
    await until((workspace / "up").exists)
    command_lines = str([process.cmdline() for process in psutil.Process().children(recursive=True)])
    (workspace / "go").touch()
    assert (await running).stdout == value + "input"
    assert "zq-second" not in command_lines
    assert not any(b"zq-second" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_host_with_no_port_means_http_and_https():
    settings = SandboxSettings(hosts=["API.example.com"])
    assert [settings.allows(Address.of("api.example.com.", port)) for port in (80, 443, 22)] == [True, True, False]
    assert not settings.allows(Address.of("evil.api.example.com", 443))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ports": [80]}, "ports.0: give a port from 1024"),
        ({"hosts": ["https://api.example.com"]}, "hosts.0: .* with no scheme"),
        ({"hosts": ["*.example.com"]}, "is no host"),
        ({"hosts": ["localhost:5433"]}, "Name its port in sandbox.ports"),
    ],
)
def test_a_bad_port_or_host_is_named(keys, message):
    with pytest.raises(RolltapError, match=message):
        validated(SandboxSettings, keys, "sandbox")
