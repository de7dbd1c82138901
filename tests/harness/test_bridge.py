"""The bridge, in front of a server that reports what reaches it."""

import gzip

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from rolltap.harness.bridge import bridge
from rolltap.harness.gateway_client import Endpoint


@pytest.fixture
def seen():
    return []


@pytest.fixture
async def agent(seen):
    async def upstream(request):
        seen.append((request.path_qs, request.headers, await request.read()))
        return web.Response(status=429, text="busy", headers={"Retry-After": "3", "X-Other": "1"})

    async with RawTestServer(upstream) as server, aiohttp.ClientSession() as http:
        endpoint = Endpoint(http, "own", str(server.make_url("/e/own/v1")), "own-key")
        async with bridge(endpoint) as path, aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(path))) as agent:
            yield lambda route, **options: agent.post(URL(f"http://bridge{route}", encoded=True), **options)


@pytest.mark.parametrize(
    ("route", "arrives"),
    [
        ("/v1/responses", "/v1/responses"),
        ("/v1/messages/count_tokens?beta=true", "/v1/messages/count_tokens?beta=true"),
        (
            "/v1beta/models/g-2.5:streamGenerateContent?key=k&alt=sse",
            "/v1beta/models/g-2.5:streamGenerateContent?alt=sse",
        ),
        ("/v1beta/models/org/name%3AcountTokens", "/v1beta/models/org/name:countTokens"),
    ],
)
async def test_every_apis_routes_lead_to_the_episode(agent, seen, route, arrives):
    response = await agent(route, data=b"{}")
    assert [path for path, _, _ in seen] == [f"/e/own{arrives}"]
    assert (response.status, await response.text(), response.headers["Retry-After"]) == (429, "busy", "3")
    assert "X-Other" not in response.headers


async def test_only_harmless_headers_pass_and_a_compressed_body_stays_readable(agent, seen):
    harmless = {"anthropic-version": "2023-06-01", "X-Stainless-Retry-Count": "1", "content-encoding": "gzip"}
    others = dict.fromkeys(["Authorization", "x-api-key", "x-goog-api-key", "X-Episode-Id", "X-Session-Id"], "other")
    await agent("/v1/messages", data=gzip.compress(b"{}"), headers=harmless | others)
    [(_, headers, body)] = seen
    assert ({name: headers[name] for name in harmless}, body) == (harmless, b"{}")
    assert headers["Authorization"] == "Bearer own-key"
    assert "other" not in headers.values()


async def test_no_other_route_leaves_the_bridge(agent, seen):
    routes = ["/metrics", "/v1beta", "/v1beta/../../../weights", "/v1beta/%2e%2e/x", "/v1/%252e%252e/x", "/v1//x"]
    routes += ["/v1/a%2f..%2f..%2fx", "/v1/a%3fkey=k", "/v1betax/models", "/e/other/v1beta/models"]
    assert [(await agent(route)).status for route in routes] == [404] * len(routes)
    assert not seen


@pytest.mark.parametrize("begun", [False, True])
async def test_a_gateway_that_dies_never_looks_like_a_whole_reply(begun):
    async def dying(request):
        response = web.StreamResponse()
        if begun:
            await response.prepare(request)
            await response.write(b"data: half")
        request.transport.close()
        return response

    async with (
        RawTestServer(dying) as server,
        aiohttp.ClientSession() as http,
        bridge(Endpoint(http, "own", str(server.make_url("/e/own/v1")), "own-key")) as path,
        aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(path))) as agent,
    ):
        with pytest.raises(aiohttp.ClientError, match=None if begun else "503"):
            await (await agent.post("http://bridge/v1/responses", raise_for_status=True)).read()
