"""Routes that are not the gateway's pass to an upstream, here a mock on loopback."""

import asyncio
import socket
from contextlib import asynccontextmanager

import aiohttp
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

from rolltap.commands.route_flags import inherited_upstream, parse_upstream
from rolltap.core.errors import RolltapError
from rolltap.gateway.http.auth import Access
from rolltap.gateway.serve import serve
from rolltap.gateway.settings import GatewaySettings
from scripted import user
from served import served

KEY, ADMIN = "the-upstreams-key", "the-admin-key"


@pytest.fixture
async def mock(monkeypatch):
    """The upstream. `seen` has each request with its body, and `go_on` lets a stream finish."""

    async def answer(request):
        server.seen.append((request, await request.read()))
        match request.path.split("/")[2:]:
            case ["embeddings"]:
                return web.json_response({"data": [{"index": 0, "embedding": [0.5, 0.25]}]})
            case ["status", status]:
                headers = {"Location": "/v1/embeddings", "Retry-After": "7"}
                return web.Response(status=int(status), text=f"about {KEY}", headers=headers)
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first\n")
        await server.go_on.wait()
        if request.path.endswith("broken"):
            request.transport.abort()
        else:
            await response.write(b"second\n")
        return response

    monkeypatch.setenv("FAR", KEY)
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    server = TestServer(app)
    server.seen, server.go_on = [], asyncio.Event()
    async with server:
        yield server


@asynccontextmanager
async def before(mock, folder, paths=(), **options):
    upstream = {"url": str(mock.make_url("/v1")), "api_key_env": "FAR", "paths": paths}
    async with served(folder, upstream=upstream, **options) as rig:
        yield rig


async def status_of(rig, path, method="POST", **headers):
    async with rig.http.request(method, URL(rig.url + path, encoded=True), headers=headers) as response:
        return response.status


async def test_embeddings_pass_with_the_upstreams_key_and_none_of_ours(mock, tmp_path):
    async with before(mock, tmp_path, admin_key=ADMIN) as rig:
        _, opened = await rig.post("/episodes", key=ADMIN)
        episode, key = opened["episode_id"], opened["api_key"]
        ours = {"extra_headers": {"X-Api-Key": key, "Cookie": key}, "extra_query": {"key": key, "region": "eu"}}
        answer = await rig.client(episode, key).embeddings.create(model="small", input="text", **ours)
        assert answer.data[0].embedding == [0.5, 0.25]
        [(request, body)] = mock.seen
        assert (request.path_qs, request.headers["Authorization"]) == ("/v1/embeddings?region=eu", f"Bearer {KEY}")
        assert b'"text"' in body and episode not in repr(request.raw_headers)
        assert rig.trace(episode).calls == ()

        assert await status_of(rig, "/v1/embeddings") == 401
        await rig.post(f"/episodes/{episode}/end", key=ADMIN)
        assert await status_of(rig, "/v1/embeddings", Authorization=f"Bearer {key}") == 409
        assert len(mock.seen) == 1


async def test_a_reply_is_streamed_and_a_broken_one_does_not_look_whole(mock, tmp_path):
    async with before(mock, tmp_path) as rig:
        async with rig.http.post(f"{rig.url}/v1/audio/speech") as response:
            assert await response.content.readline() == b"first\n"
            mock.go_on.set()
            assert await response.read() == b"second\n"
        with pytest.raises(aiohttp.ClientError):
            async with rig.http.post(f"{rig.url}/v1/audio/broken") as response:
                await response.read()


async def test_an_error_keeps_its_status_and_body_but_for_the_key_and_no_redirect_is_followed(mock, tmp_path):
    async with before(mock, tmp_path) as rig:
        async with rig.http.get(f"{rig.url}/v1/status/429") as response:
            said = response.status, response.headers["Retry-After"], await response.text()
        assert said == (429, "7", "about [secret:FAR]")
        assert await status_of(rig, "/v1/status/307") == 503
    assert len(mock.seen) == 2


async def test_no_model_call_and_no_other_providers_request_goes_upstream(mock, tmp_path):
    paths = ["chat/completions/", "/chat/completions", "x/../chat/completions", "%63hat/completions/", "x%2F..%2Fchat"]
    paths += ["responses/compact", "messages/batches", "Completions", "../admin", "models/m:embedContent"]
    async with before(mock, tmp_path) as rig:
        assert {await status_of(rig, f"/v1/{path}") for path in paths} == {404}
        assert await status_of(rig, "/v1/chat/completions", "GET") == 405
        assert await status_of(rig, "/v1/files", **{"anthropic-version": "1"}) == 404
    assert mock.seen == []


async def test_paths_limits_what_passes(mock, tmp_path):
    async with before(mock, tmp_path, paths=["/v1/embeddings"]) as rig:
        statuses = [await status_of(rig, f"/v1/{path}") for path in ("embeddings", "embeddings2", "files")]
    assert statuses == [200, 403, 403]


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://localhost:3000"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "page.example:8000"}]
)
async def test_a_web_page_cannot_spend_the_key_of_a_keyless_gateway(mock, tmp_path, headers):
    async with before(mock, tmp_path) as rig:
        assert await status_of(rig, "/v1/embeddings", "GET", **headers) == 403
    assert mock.seen == []


@pytest.mark.parametrize(
    ("status", "sent", "recorded"), [(500, "crashed", "error"), (500, "done", "done"), (400, "crashed", "crashed")]
)
async def test_a_crash_after_the_upstream_failed_is_not_the_policys(mock, tmp_path, status, sent, recorded):
    async with before(mock, tmp_path) as rig:
        await rig.ask([user("Hi")])
        await status_of(rig, f"/e/e1/v1/status/{status}")
        assert (await rig.post("/episodes/e1/end", {"status": sent}))[1]["status"] == recorded


async def test_with_no_upstream_or_a_wrong_one_the_error_says_so(rig, tmp_path):
    with pytest.raises(openai.NotFoundError, match="--upstream URL"):
        await rig.client().embeddings.create(model="small", input="text")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        async with served(tmp_path, upstream={"url": f"http://127.0.0.1:{port}"}) as alone:
            with pytest.raises(openai.InternalServerError, match=f"did not answer http://127.0.0.1:{port}/v1/embed"):
                await alone.client().embeddings.create(model="small", input="text")
    async with served(tmp_path, port=port, upstream={"url": f"http://127.0.0.1:{port}"}) as looped:
        with pytest.raises(openai.BadRequestError, match="is this gateway itself"):
            await looped.client().embeddings.create(model="small", input="text")


@pytest.mark.parametrize(
    ("value", "message"),
    [("", "FAR is not set"), (ADMIN, "rolltap's own keys"), (Access(None).key_for("e1"), "rolltap's own keys")],
)
async def test_a_key_that_is_missing_or_ours_stops_the_start(monkeypatch, value, message):
    monkeypatch.setenv("FAR", value)
    upstream = {"url": "http://127.0.0.1:1", "api_key_env": "FAR"}
    with pytest.raises(RolltapError, match=f"upstream.api_key_env: .*{message}"):
        await serve(GatewaySettings(model={"name": "m"}, upstream=upstream, admin_key=ADMIN), print)


def test_the_environments_key_is_offered_only_to_the_host_that_it_was_for(monkeypatch):
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert inherited_upstream() == {"url": "http://127.0.0.1:1/v1/", "api_key_env": "OPENAI_API_KEY"}
    assert parse_upstream("http://127.0.0.1:1/v2", None)["api_key_env"] == "OPENAI_API_KEY"
    assert parse_upstream("http://127.0.0.1:2/v1", None)["api_key_env"] is None
    monkeypatch.setenv("OPENAI_API_KEY", Access(ADMIN).key_for("outer"))  # one `rolltap run` inside another
    assert inherited_upstream() is None
