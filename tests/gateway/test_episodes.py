"""Naming episodes, their keys, and the admin routes."""

import asyncio

import openai
import pytest

from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from scripted import running, until, user

HI = [user("hi")]


async def test_a_user_s_own_loop(rig):
    run = {"temperature": 0.6, "top_p": 1.0, "max_tokens": 50}
    _, opened = await rig.post("/episodes", {"task_id": 7, "group_id": "g", "metadata": {"k": "é"}, "sampling": run})
    key = opened["episode_id"]
    client = rig.sdk.with_options(base_url=opened["base_url"], api_key=opened["api_key"])
    await client.chat.completions.create(model="m", messages=HI, temperature=0, top_p=0.5, max_tokens=999, seed=1)
    assert (await rig.post(f"/episodes/{key}/end"))[1]["calls"] == 1
    for value in (0.25, 0.75):
        await rig.post(f"/episodes/{key}/scores", {"value": value})

    trace = rig.trace(key)
    assert (trace.episode.task_id, trace.episode.group_id, trace.episode.status) == ("7", "g", "done")
    assert (trace.episode.metadata, reward(trace)) == ('{"k": "é"}', 0.75)
    used, asked = rig.engine.seen[0][0], trace.calls[0].requested_sampling
    assert (used.temperature, used.top_p, used.max_tokens, used.seed) == (0.6, 1.0, 50, None)
    assert (trace.calls[0].sampling.temperature, asked.temperature, asked.top_p) == (0.6, 0, 0.5)
    with pytest.raises(openai.ConflictError, match="has ended"):
        await rig.ask(HI, key)


async def test_headers_and_keys_name_an_episode(rig):
    _, opened = await rig.post("/episodes")
    await rig.ask(HI, None, extra_headers={"X-Episode-Id": "a"})
    await rig.ask(HI, None, extra_headers={"X-Session-Id": "b"})
    await rig.client(None, opened["api_key"]).chat.completions.create(model="m", messages=HI)
    assert {t.episode.episode_id: len(t.calls) for t in TraceReader(rig.folder)} == {
        "a": 1,
        "b": 1,
        opened["episode_id"]: 1,
    }


async def test_an_episode_s_key_opens_its_own_model_routes_and_no_more(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path, admin_key="secret") as rig:
        (_, own), (_, other) = [await rig.post("/episodes", key="secret") for _ in range(2)]

        async def status(path, key):
            return (await rig.post(path, {"messages": HI} if "/v1/" in path else {"value": 1}, key))[0]

        chat = "/e/{episode_id}/v1/chat/completions".format
        assert await status(chat(**own), own["api_key"]) == 200
        assert await status(chat(**other), own["api_key"]) == 403
        assert await status(chat(**other), own["api_key"].replace(own["episode_id"], other["episode_id"])) == 401
        assert await status("/v1/chat/completions", None) == 401
        for path in ("/episodes", "/weights", *(f"/episodes/{own['episode_id']}/{end}" for end in ("end", "scores"))):
            assert [await status(path, key) for key in (own["api_key"], "guess", None)] == [403, 401, 401]
        assert not any(b"secret" in path.read_bytes() for path in tmp_path.glob("journal/*"))


async def test_a_lower_tier_does_not_replace_a_score_of_the_same_name(rig):
    await rig.ask(HI)
    for score in ({"value": 0}, {"value": 1, "tier": "self"}):
        await rig.post("/episodes/e1/scores", score)
    assert reward(rig.trace()) == 0


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Origin": "http://[::1]:3000"}, 200),
        ({"Content-Encoding": "gzip"}, 400),
    ],
)
async def test_a_foreign_page_and_an_unreadable_body_are_refused(rig, headers, status):
    async with rig.http.post(f"{rig.url}/episodes", data=b"{    }", headers=headers) as response:
        assert response.status == status


async def test_ending_an_episode_cancels_its_calls(rig):
    rig.engine.script = [[500, asyncio.Event()]]
    call = asyncio.create_task(rig.ask(HI))
    await until(lambda: rig.engine.running)
    assert (await rig.post("/episodes/e1/end", {"status": "timeout"}))[1]["status"] == "timeout"
    with pytest.raises(openai.ConflictError):
        await call
    assert [c.status for c in rig.trace().calls] == ["undelivered"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/episodes/nobody/end", {}, 404),
        ("/episodes/nobody/scores", {"value": 1}, 404),
        ("/episodes/e1/scores", {}, 400),
        ("/episodes/e1/scores", {"value": 1e308}, 400),
        ("/weights", {"adapter": "x" * 300, "version": 1}, 400),
        ("/episodes/e1/scores", {"value": float("nan")}, 400),
        ("/episodes/e1/scores", {"value": 1, "tier": "vibes"}, 400),
        ("/episodes", {"taskid": "typo"}, 400),
        ("/weights", {"adapter": "/no/such/folder", "version": 1}, 400),
        ("/e/a%20b/v1/chat/completions", {"messages": HI}, 400),
    ],
)
async def test_bad_admin_requests(rig, path, body, status):
    await rig.ask(HI)
    found, answer = await rig.post(path, body)
    assert (found, answer["error"]["type"]) == (status, "invalid_request_error")


async def test_an_episode_with_no_call_says_what_its_dialect_refused(rig):
    key = (await rig.post("/episodes"))[1]["episode_id"]
    await rig.post(f"/e/{key}/v1/chat/completions", {"messages": HI, "n": 0})
    assert "refused it: Expected `int` >= 1 - at `n`" in (await rig.post(f"/episodes/{key}/end"))[1]["detail"]


async def test_metadata_counts_towards_memory(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path, max_bytes=640_000) as rig:
        for _ in range(3):
            await rig.post("/episodes", {"metadata": {"text": "x" * 400_000}})
        assert len(rig.gateway.episodes) == 1


async def test_a_run_refuses_a_schema_that_the_trainer_could_not_repeat(rig):
    rig.engine.follows_schemas = True
    key = (await rig.post("/episodes", {"sampling": {"temperature": 1}}))[1]["episode_id"]
    await rig.ask(HI, "e1", response_format={"type": "json_object"})
    with pytest.raises(openai.BadRequestError, match="cannot enforce response_schema in a run"):
        await rig.ask(HI, key, response_format={"type": "json_object"})
    assert [generation.schema for generation, _ in rig.engine.seen] == ['{"type": "object"}']
