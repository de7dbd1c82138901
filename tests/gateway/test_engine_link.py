"""Connections to an engine server."""

import asyncio
import json
import shutil
import ssl
import subprocess
from contextlib import aclosing, asynccontextmanager, closing

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given
from hypothesis import strategies as st

from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.remote import http1, stream
from rolltap.gateway.engines.remote.connection import Link
from rolltap.gateway.engines.remote.json_ids import PromptCache


@asynccontextmanager
async def echoing(**options):
    """Gives a link, and the transport of each request that the server got."""
    transports = []

    async def echo(request):
        transports.append(request.transport)
        body = await request.json()
        if body == "hang":
            await asyncio.Event().wait()
        if body == "drop" and transports.count(request.transport) > 1:
            request.transport.abort()
        return web.json_response(body)

    app = web.Application(client_max_size=1 << 30)
    app.router.add_post("/under/echo", echo)
    server = TestServer(app)
    await server.start_server(**options)
    try:
        with closing(Link("it", str(server.make_url("/under/v1/")), None)) as link:
            yield link, transports
    finally:
        await server.close()


async def test_a_connection_is_used_again_unless_it_was_idle_too_long(monkeypatch):
    async with echoing() as (link, transports):
        for body in ("a", "é" * 2_000_000, "b"):
            assert await link.fetch("/echo", str, body) == body
        assert len(set(transports)) == 1
        monkeypatch.setattr(http1, "IDLE_SECONDS", 0)
        await link.tell("/echo", "c")
        assert len(set(transports)) == 2


async def test_a_connection_that_the_server_has_dropped_is_replaced():
    async with echoing() as (link, transports):
        await link.tell("/echo", "a")
        transports[-1].close()
        await asyncio.sleep(0.02)
        assert [await link.fetch("/echo", str, body) for body in ("b", "drop")] == ["b", "drop"]
        assert len(set(transports)) == 3


async def test_an_answer_that_was_left_or_is_late_never_reaches_the_next_request():
    async with echoing() as (link, _):
        async with link.request("/echo", "x" * 5_000_000):
            pass
        assert await link.fetch("/echo", str, "a") == "a"
        with pytest.raises(EngineError, match=r"did not answer /echo in 0\.05 s"):
            await link.tell("/echo", "hang", seconds=0.05)
        assert await link.fetch("/echo", str, "b") == "b"


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
async def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run(
        [*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, capture_output=True, check=True
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    async with echoing(ssl=context) as (link, _):
        with pytest.raises(EngineError, match="CERTIFICATE_VERIFY_FAILED"):
            await link.tell("/echo", "a")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    async with echoing(ssl=context) as (link, _):
        assert await link.fetch("/echo", str, "a") == "a"


@asynccontextmanager
async def streaming(monkeypatch, period_ms):
    """Gives a queue of what the server is to send, where None ends the body, and a reply that is coalesced."""
    monkeypatch.setattr(stream, "COALESCE_MS", period_ms)
    queue = asyncio.Queue()

    async def send(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while token := await queue.get():
            await response.write(b'data: {"id": %d}\n\n' % token)
            queue.task_done()
        return response

    class Reader:
        def read(self, events):
            return [json.loads(event)["id"] for event in events], [], None

    app = web.Application()
    app.router.add_post("/send", send)
    async with TestServer(app) as server, asyncio.timeout(30):
        with closing(Link("it", str(server.make_url("/")), None)) as link:
            async with aclosing(stream.read_reply(link, "/send", {"stream": True}, Reader(), coalesce=True)) as reply:
                yield queue, reply


async def test_close_tokens_are_coalesced_but_neither_the_first_nor_the_end_waits(monkeypatch):
    async with streaming(monkeypatch, period_ms=10**12) as (queue, reply):
        queue.put_nowait(1)
        assert (await anext(reply))[0] == [1]
        rest = asyncio.ensure_future(anext(reply))
        for token in (2, 3, 4):
            queue.put_nowait(token)
            await queue.join()
            await asyncio.sleep(0.005)
        queue.put_nowait(None)
        assert (await rest)[0] == [2, 3, 4]


async def test_a_held_token_goes_on_without_another_after_it(monkeypatch):
    async with streaming(monkeypatch, period_ms=20) as (queue, reply):
        for token in (1, 2, 3):
            queue.put_nowait(token)
            assert (await anext(reply))[0] == [token]
        queue.put_nowait(None)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9), st.lists(st.integers(0, 200_000), max_size=4))))
def test_a_cached_prompt_is_written_as_any_other(calls):
    cache = PromptCache(max_bytes=700)
    prompts = dict.fromkeys("abc", ())
    for episode, kept, new in calls:
        prompts[episode] = [*prompts[episode][:kept], *new]
        written = cache.json(Generation(prompts[episode], 1, frozenset(), episode_id=episode))
        assert json.loads(bytes(written)) == prompts[episode]
        assert cache.size <= 700
