"""Keys, limits, backpressure, shutdown and metrics."""

import asyncio
import json
import logging

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rolltap.gateway.engines.base import Tokens
from rolltap.traces.store.reader import TraceReader
from scripted import assistant, running, until, user

HI = [user("hi")]
CHAT = "/v1/chat/completions"


async def metrics(rig):
    async with rig.http.get(f"{rig.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


async def raw_request(rig, data):
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    writer.write(data)
    return reader, writer


@pytest.mark.parametrize("place", ["Authorization", "x-api-key", "x-goog-api-key", "?key"])
async def test_a_key_counts_wherever_a_dialect_puts_it_and_is_never_written(codec_for, tmp_path, caplog, place):
    caplog.set_level(logging.DEBUG)
    async with running(codec_for("smollm2"), tmp_path, admin_key="admin-secret") as rig:
        own = (await rig.post("/episodes", key="admin-secret"))[1]

        async def status(key):
            value = f"Bearer {key}" if place == "Authorization" else key
            sent = {"params": {"key": key}} if place == "?key" else {"headers": {place: value}}
            async with rig.http.post(rig.url + CHAT, json={"messages": HI}, **sent) as response:
                return response.status

        assert [await status(key) for key in (own["api_key"], "admin-secret", "wrong-secret")] == [200, 200, 401]
        rig.engine.script = [[RuntimeError("broken")]]
        assert await status("admin-secret") == 503
        reader, writer = await raw_request(rig, b"GET / HTTP/1.1\r\nx-api-key : admin-secret\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()

    assert len(rig.trace(own["episode_id"]).calls) == 1
    written = caplog.text + repr(list(TraceReader(tmp_path)))
    assert "-secret" not in written
    assert own["api_key"].rpartition(".")[2] not in written


async def test_metrics_need_the_admin_key(codec_for, tmp_path):
    async with (
        running(codec_for("smollm2"), tmp_path, admin_key="secret") as rig,
        rig.http.get(f"{rig.url}/metrics") as response,
    ):
        assert response.status == 401


async def test_metrics_count_what_happened(rig):
    await rig.ask(HI)
    await rig.ask([*HI, assistant("ok"), user("more")], stream=True)
    await rig.post(CHAT, {"messages": []})
    found, calls = await metrics(rig), rig.trace().calls
    assert found["rolltap_requests_total", "delivered"] == found["rolltap_call_seconds_count",] == 2
    assert found["rolltap_requests_total", "invalid"] == found["rolltap_first_token_seconds_count",] == 1
    assert found["rolltap_tokens_total", "prompt"] == sum(call.prompt_length for call in calls)
    assert found["rolltap_tokens_total", "sampled"] == sum(len(call.sampled_ids) for call in calls)
    assert (found["rolltap_new_chains_total", "first"], found["rolltap_calls_in_flight",]) == (1, 0)


async def test_calls_beyond_the_limit_are_told_to_come_back(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path, max_calls=2) as rig:
        rig.engine.script = [[gate := asyncio.Event(), 500, 2]] * 2
        held = asyncio.gather(rig.ask(HI, "a"), rig.ask(HI, "b"))
        await until(lambda: rig.engine.running == 2)
        with pytest.raises(openai.RateLimitError, match="2 calls in flight") as refused:
            await rig.ask(HI)
        assert refused.value.response.headers["Retry-After"] == "1"
        assert (await metrics(rig))["rolltap_calls_in_flight",] == 2
        gate.set()
        await held
        await rig.ask(HI, "a", extra_headers={"X-Stainless-Retry-Count": "1"})
        assert [call.status for call in rig.trace("a").calls] == ["delivered"] * 2


async def test_bodies_in_flight_are_bounded(rig, monkeypatch):
    monkeypatch.setattr("rolltap.gateway.http.limits.MAX_BYTES", 500)
    rig.engine.script = [[gate := asyncio.Event(), 500, 2]]
    held = asyncio.create_task(rig.ask([user("word " * 200)]))
    await until(lambda: rig.engine.running)
    with pytest.raises(openai.RateLimitError):
        await rig.ask(HI)
    gate.set()
    await held
    await rig.ask(HI)


async def test_a_client_that_stops_reading_holds_the_engine_back(rig):
    pieces, taken = 20_000, 0
    piece = Tokens(rig.ids(" responsibilities") * 100, [-1.0] * 100, 0)

    async def endless(_):
        nonlocal taken
        for taken in range(pieces):  # noqa: B007
            await asyncio.sleep(0)
            yield piece

    rig.engine.generate, rig.engine.context_window = endless, 10**7
    body = json.dumps({"messages": HI, "stream": True}).encode()
    head = b"POST /e/e1%s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (CHAT.encode(), len(body))
    _, writer = await raw_request(rig, head + body)
    await until(lambda: taken)
    before = None
    while before != taken:
        before = taken
        await asyncio.sleep(0.1)
    assert taken < pieces / 2
    writer.transport.abort()
    await until(lambda: [c.status for t in TraceReader(rig.folder) for c in t.calls] == ["undelivered"])


async def test_shutdown_lets_calls_in_flight_finish_and_takes_no_more(codec_for, tmp_path):
    async def call_across_shutdown(url, gate):
        async with aiohttp.ClientSession() as http, http.post(url + CHAT, json={"messages": HI, "stream": True}) as r:
            with pytest.raises(aiohttp.ClientConnectionError):
                while True:
                    async with http.get(f"{url}/health"):
                        await asyncio.sleep(0.01)
            gate.set()
            return await r.read()

    async with running(codec_for("smollm2"), tmp_path) as rig:
        rig.engine.script = [[500, gate := asyncio.Event(), 501, 2]]
        call = asyncio.create_task(call_across_shutdown(rig.url, gate))
        await until(lambda: rig.engine.running)
    assert (await call).endswith(b"data: [DONE]\n\n")
    assert [(c.status, c.sampled_ids) for t in TraceReader(tmp_path) for c in t.calls] == [("delivered", (500, 501, 2))]
    assert not list(tmp_path.glob("journal/*.journal"))


async def test_health_follows_the_engine(rig):
    async def status():
        async with rig.http.get(f"{rig.url}/health") as response:
            return response.status

    assert await status() == 200
    rig.engine.healthy = lambda: asyncio.sleep(0, False)
    assert await status() == 503


async def test_an_upload_counts_before_it_is_whole(rig, monkeypatch):
    monkeypatch.setattr("rolltap.gateway.http.limits.MAX_BYTES", 500)
    head = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000\r\n\r\n" % CHAT.encode()
    _, writer = await raw_request(rig, head + b" " * 1000)
    while not (await metrics(rig))["rolltap_calls_in_flight",]:
        await asyncio.sleep(0.01)
    with pytest.raises(openai.RateLimitError):
        await rig.ask(HI)
    writer.close()


async def test_one_episode_cannot_take_every_place(rig, monkeypatch):
    monkeypatch.setattr("rolltap.gateway.http.limits.MAX_EPISODE_CALLS", 1)
    rig.engine.script = [[gate := asyncio.Event(), 500, 2]]
    held = asyncio.create_task(rig.ask(HI))
    await until(lambda: rig.engine.running)
    with pytest.raises(openai.RateLimitError, match="this episode"):
        await rig.ask(HI)
    await rig.ask(HI, "another")
    gate.set()
    await held
