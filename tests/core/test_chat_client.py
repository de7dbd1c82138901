import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rolltap.core.chat_client import Chat, NoReply

MESSAGES = [{"role": "user", "content": "a private statement"}]


@pytest.fixture
async def server():
    async def answer(request):
        if request.path.startswith("/refuses"):
            return web.Response(status=400, text=await request.text())
        return web.json_response({"choices": [{"message": {"content": f"<think>So.</think>{request.host}"}}]})

    app = web.Application()
    app.router.add_post("/{base}/chat/completions", answer)
    async with TestServer(app) as server:
        yield f"127.0.0.1:{server.port}"


async def test_a_blocking_call_works_inside_an_event_loop_and_drops_reasoning(server):
    async def notebook_cell():
        return Chat(f"http://{server}/v1", "m", key_variable=None, seconds=60).ask(MESSAGES)

    assert (await asyncio.to_thread(asyncio.run, notebook_cell())).text == server


@pytest.mark.parametrize("quote_errors", [False, True])
async def test_an_error_quotes_the_endpoint_only_if_asked_to(server, quote_errors):
    chat = Chat(f"http://{server}/refuses", "m", key_variable=None, seconds=60, quote_errors=quote_errors)
    with pytest.raises(NoReply, match="HTTP 400") as error:
        await chat.complete(MESSAGES)
    assert ("private" in str(error.value)) == quote_errors


async def test_the_environments_proxy_is_used_unless_turned_off(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://{server}")
    async with TestServer(web.Application()) as origin:  # it has no routes, so only the proxy can answer
        url = str(origin.make_url("/v1"))
        assert "127.0.0.1" in (await Chat(url, "m", key_variable=None, seconds=60).complete(MESSAGES)).text
        with pytest.raises(NoReply, match="HTTP 404"):
            await Chat(url, "m", key_variable=None, seconds=60, use_proxy=False).complete(MESSAGES)
